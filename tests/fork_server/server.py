"""`server.py FOLDER`: imports the slow packages once, then forks a process for each client. It ends with its stdin."""

import atexit
import contextlib
import gc
import importlib
import marshal
import os
import re
import runpy
import selectors
import signal
import socket
import sys
import types

# Nothing of Stagewise: each process imports and patches for itself.
PRELOADED = (
    "peft",
    "psutil",
    "s3fs",
    "torch.distributed.run",
    "torchtitan.train",
    "transformers.models.llama.modeling_llama",
    *(f"torchtitan.models.{family}" for family in ("llama3", "llama4", "qwen3", "deepseek_v3")),
)

# What the interpreter, a C library or a preloaded package reads only once. With another value, a process starts cold.
READ_AT_IMPORT = re.compile(
    r"PYTHON(?!PATH|UNBUFFERED|_EXEC).+|TORCH(?!ELASTIC_|_NCCL_|INDUCTOR_CACHE_DIR).+|"
    r"(HF|HUGGINGFACE|TRANSFORMERS|XDG|FSSPEC|LD|LC|MALLOC|ATEN|MKL|CUDA)_.+|LANG|HOME|TMPDIR"
)


def settings(environment):
    return {name: value for name, value in environment.items() if READ_AT_IMPORT.fullmatch(name)}


def can_fork(request, own_settings):
    arguments = [argument for argument in request["arguments"] if argument != "-u"]
    is_plain = bool(arguments) and (arguments[0] in ("-c", "-m") or not arguments[0].startswith("-"))
    return is_plain and settings(request["environment"]) == own_settings


def serve(folder, own_settings):
    """Returns only in a forked process, with the request that it is to run."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"{folder}/socket")
    listener.listen()
    events = selectors.PollSelector()
    events.register(listener, selectors.EVENT_READ)
    events.register(sys.stdin, selectors.EVENT_READ)
    running = {}  # By the client's connection: the process's id, and a descriptor that is readable once it has ended.
    print("ready")
    while True:
        source = events.select()[0][0]
        if source.fileobj is sys.stdin:
            for pid, _ in running.values():
                os.killpg(pid, signal.SIGKILL)
            os._exit(0)
        elif source.fileobj is listener:
            client = listener.accept()[0]
            message, streams, _, _ = socket.recv_fds(client, 1 << 20, 3)
            request, pid = message and marshal.loads(message), 0
            if request and can_fork(request, own_settings):
                pid = fork_session(streams)
                if pid == 0:
                    for connection in (listener, client, *running):
                        connection.close()
                    for _, ended in running.values():
                        os.close(ended)
                    return request
                running[client] = pid, os.pidfd_open(pid)
                events.register(client, selectors.EVENT_READ)
                events.register(running[client][1], selectors.EVENT_READ, client)
            for stream in streams:
                os.close(stream)
            tell(client, pid)
            if not pid:
                client.close()
        elif source.fileobj in running:
            client, number = source.fileobj, b""
            with contextlib.suppress(ConnectionError):
                number = client.recv(64)
            os.kill(running[client][0], int(number or signal.SIGKILL))  # A client that was killed takes it along.
            if not number:
                events.unregister(client)
        else:
            client = source.data
            pid, ended = running.pop(client)
            tell(client, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            events.unregister(ended)
            os.close(ended)
            if client in events.get_map():
                events.unregister(client)
            client.close()


def tell(client, number):
    with contextlib.suppress(ConnectionError):
        client.send(b"%d" % number)


def fork_session(streams):
    """`os.fork`, which returns in the parent once the child has its own session and these standard streams."""
    waiting, done = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
    os.close(done)
    os.read(waiting, 1)
    os.close(waiting)
    return pid


def become(request):
    """Give this process what a fresh interpreter would have had."""
    import numpy
    import torch

    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    if "-u" not in request["arguments"][:1] and not os.environ.get("PYTHONUNBUFFERED"):
        sys.stdout.reconfigure(write_through=False, line_buffering=sys.stdout.isatty())
    sys.path[:0] = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    importlib.invalidate_caches()
    # Processes that all had the server's random state would agree with each other for no reason.
    torch.default_generator.seed()
    numpy.random.seed()
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    gc.enable()


def run(arguments):
    if arguments[0] == "-u":
        arguments = arguments[1:]
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.path.insert(0, "")
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(arguments[1], "<string>", "exec"), vars(main))
    elif arguments[0] == "-m":
        sys.argv = list(arguments[1:])
        sys.path.insert(0, os.getcwd())
        sys.modules.pop(arguments[1], None)  # Or runpy would warn that it is imported already.
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(arguments)
        sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")


def exit_at_once(status):
    """The last exit handler. Unloading torch would take a second, and frozen objects would be reported as leaks."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status[0])


def main(folder):
    own_settings, status = settings(os.environ), [1]
    atexit.register(exit_at_once, status)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has its background jobs ignore these two.
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    # torchrun's rendezvous names each log record by `inspect.stack()`, which takes half a second for each launch.
    rendezvous = importlib.import_module("torch.distributed.elastic.rendezvous.dynamic_rendezvous")
    rendezvous.get_method_name = lambda depth=2: sys._getframe(depth).f_code.co_name
    gc.freeze()  # A collection in a forked process would copy every page that holds an object.
    request = serve(folder, own_settings)
    become(request)
    try:
        run(request["arguments"])
        status[0] = 0
    except SystemExit as stop:
        status[0] = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise


if __name__ == "__main__":
    main(sys.argv[1])
