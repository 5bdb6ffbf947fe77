"""A job's claim on its folder. It keeps a second job out, and ends with the job however that dies."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
from typing import Any, Protocol

import psutil

from stagewise.checkpoint.storage import LocalStore, Store
from stagewise.errors import FolderInUseError, StorageError
from stagewise.names import printable

logger = logging.getLogger("stagewise")

CLAIM_FILE = ".stagewise-claim"
HEARTBEAT_SECONDS = 5.0
LEASE_SECONDS = 30.0

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


class FolderClaim(Protocol):
    def confirm(self) -> None:
        """Raise if another job has taken the folder since."""

    def release(self) -> None: ...


def claim_folder(store: Store) -> FolderClaim:
    """Claim the folder with a file lock or, where there are none, with a lease."""
    store.make()
    if isinstance(store, LocalStore) and (lock := store.attempt("write", CLAIM_FILE, lambda: _FileLock.take(store))):
        return lock
    return _Lease(store)


class _FileLock:
    """The kernel drops it when the process ends."""

    def __init__(self, descriptor: int) -> None:
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        # A forked child, such as a data loader's worker, would keep the lock after this process has died.
        os.register_at_fork(after_in_child=self._file.close)

    @classmethod
    def take(cls, store: LocalStore) -> "_FileLock | None":
        lock = cls(os.open(store.path / CLAIM_FILE, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            fcntl.flock(lock._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            lock.release()
            if error.errno in _NO_LOCKS:
                return None
            raise (
                _in_use(store, _parse(store.read(CLAIM_FILE))) if isinstance(error, BlockingIOError) else error
            ) from None
        with contextlib.suppress(OSError):  # The text only serves the message, and a full disk must not bar a resume.
            lock._file.write(json.dumps(_this_process()).encode())
            lock._file.truncate()
        return lock

    def confirm(self) -> None:
        """No one can take a lock that is held."""

    def release(self) -> None:
        self._file.close()


class _Lease:
    """A file that its holder keeps rewriting. One that stays the same is a dead job's; no clocks are compared."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._holder = _this_process() | {"token": uuid.uuid4().hex}
        self._released = threading.Event()
        self._wait_out_other_holder()
        self._renew(0)
        self.confirm()
        self._heartbeat = threading.Thread(target=self._beat, name="stagewise-lease", daemon=True)
        self._heartbeat.start()

    def confirm(self) -> None:
        holder = _parse(self._store.read(CLAIM_FILE))
        if holder and holder.get("token") != self._holder["token"]:
            raise _in_use(self._store, holder)

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        with contextlib.suppress(StorageError):
            self.confirm()
            self._store.delete(CLAIM_FILE)

    def _wait_out_other_holder(self) -> None:
        raw = self._store.read(CLAIM_FILE)
        holder = _parse(raw)
        if not holder or _died_on_this_host(holder):
            return
        logger.warning(
            "%s is claimed by another job. Waiting up to %d s to see if it lives.", self._store, LEASE_SECONDS
        )
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 5)
            now = self._store.read(CLAIM_FILE)
            if now is None:
                return
            if now != raw:
                raise _in_use(self._store, _parse(now))

    def _beat(self) -> None:
        beat = 0
        while not self._released.wait(HEARTBEAT_SECONDS):
            beat += 1
            try:
                self.confirm()
                self._renew(beat)
            except FolderInUseError:
                return  # The next save raises it.
            except StorageError as error:
                logger.warning("Could not renew the claim on the checkpoint folder: %s", error)

    def _renew(self, beat: int) -> None:
        self._store.put(CLAIM_FILE, json.dumps(self._holder | {"beat": beat}).encode())


def _this_process() -> dict[str, Any]:
    namespace = os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0
    return {"host": socket.gethostname(), "pid": os.getpid(), "pid_namespace": namespace}


def _died_on_this_host(holder: dict[str, Any]) -> bool:
    here = _this_process()
    same_host = all(holder.get(key) == here[key] for key in ("host", "pid_namespace"))
    return same_host and isinstance(holder.get("pid"), int) and not psutil.pid_exists(holder["pid"])


def _parse(raw: bytes | None) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(holder := json.loads(raw or b"{}"), dict):
            return holder
    return {}


def _in_use(store: Store, holder: dict[str, Any]) -> FolderInUseError:
    who = printable(f" (process {holder.get('pid')} on {holder.get('host')})") if holder else ""
    return FolderInUseError(
        f"another running job{who} saves to {store}. Stop it, or give this job a folder of its own."
    )
