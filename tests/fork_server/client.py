"""`client.py FOLDER [python's arguments]`: has the server fork a process, passes signals to it, and ends as it does."""

import marshal
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def record_pid(folder, pid):
    """For `Process`. A link appears whole, so it never reads half a number."""
    if folder:
        os.symlink(str(pid), f"{folder}/{os.getpid()}")


def main(folder, *arguments):
    pids_folder = os.environ.pop("FORK_SERVER_PIDS", None)
    ignored = [int(number) for number in PASSED_ON if signal.getsignal(number) is signal.SIG_IGN]
    request = {"arguments": arguments, "folder": os.getcwd(), "environment": dict(os.environ), "ignored": ignored}
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)  # Until there is a process to pass them to.
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(f"{folder}/socket")
    socket.send_fds(connection, [marshal.dumps(request)], [0, 1, 2])

    pid = int(connection.recv(64))
    if not pid:  # The server has declined.
        record_pid(pids_folder, os.getpid())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
        os.execv(sys.executable, [sys.executable, *arguments])
    record_pid(pids_folder, pid)
    for number in set(PASSED_ON) - set(ignored):
        signal.signal(number, lambda number, frame: connection.send(b"%d" % number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)

    status = int(connection.recv(64))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
