"""A job's lock on its folder. It keeps a second job out, and ends with the job however that dies."""

import contextlib
import errno
import fcntl
import io
import itertools
import json
import logging
import os
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import psutil

from stagewise.checkpoint.storage import LocalStore, Store
from stagewise.errors import FolderInUseError, StorageError
from stagewise.names import printable

logger = logging.getLogger("stagewise")

LOCK_FILE = ".stagewise-claim"
HEARTBEAT_SECONDS = 5.0
LEASE_SECONDS = 30.0

_RELEASE_SECONDS = 5.0
_ATTEMPTS = 5
_NO_LOCKS = (
    errno.ENOSYS,
    errno.ENOLCK,
    errno.ENOTSUP,
    524,
)  # Lustre and NFS may answer 524, ENOTSUPP.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class FolderLock(Protocol):
    def confirm(self) -> None:
        """Raise if another job has taken the folder since."""

    def release(self) -> None: ...


def lock_folder(store: Store) -> FolderLock:
    """Lock the folder with ``flock`` or, where that is missing or outlives a dead node, with a lease."""
    store.make()
    if isinstance(store, LocalStore) and not _is_on_nfs_3(store):
        with contextlib.suppress(_NoLocks):
            return _FileLock(store)
    return _Lease(store)


def _is_on_nfs_3(store: LocalStore) -> bool:
    """Before version 4, a server keeps a dead client's lock until that client boots again."""
    path, kind = store.path.resolve(), ""
    with contextlib.suppress(OSError):
        for mount in sorted(psutil.disk_partitions(all=True), key=lambda mount: len(mount.mountpoint)):
            if path.is_relative_to(mount.mountpoint):
                kind = mount.fstype
    return kind == "nfs"


class _NoLocks(StorageError):
    """The file system has no ``flock``."""


class _FileLock:
    """The kernel drops it when the process ends."""

    def __init__(self, store: LocalStore) -> None:
        self._store = store
        self._token = uuid.uuid4().hex
        self._file = store.attempt("write", LOCK_FILE, self._take)
        _held_locks.add(self)

    def confirm(self) -> None:
        """A held lock's file can be deleted. And where locks are local to a node, another node can take it too."""
        if not self._store.attempt("read", LOCK_FILE, lambda: self._is_in_place(self._file)):
            self._store.make()
            deleted, self._file = self._file, self._store.attempt("write", LOCK_FILE, self._take)
            deleted.close()
        holder = self._store.attempt("read", LOCK_FILE, lambda: _holder_of(self._file))
        if holder.get("token", self._token) != self._token and holder.get("folder") == self._folder_inode():
            raise _in_use(self._store, holder)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _take(self) -> io.FileIO:
        """Lock a file that is this user's to write and this folder's alone, replacing a free one that is not."""
        for _ in range(_ATTEMPTS):
            with contextlib.ExitStack() as unless_taken:
                file = unless_taken.enter_context(self._open())
                locked = self._try_lock(file)
                linked = os.fstat(file.fileno()).st_nlink > 1  # As after `cp -al`.
                if not locked:
                    holder = _holder_of(file)
                    if not linked or holder.get("folder") in (None, self._folder_inode()):
                        raise _in_use(self._store, holder)
                if not self._is_in_place(file):
                    continue
                if locked and file.writable() and not linked:
                    self._sign(file)
                    unless_taken.pop_all()
                    return file
                try:
                    os.unlink(self._store.path / LOCK_FILE)
                except PermissionError:
                    raise self._no_access() from None
        raise _in_use(self._store, {})

    def _open(self) -> io.FileIO:
        path = self._store.path / LOCK_FILE
        with contextlib.suppress(PermissionError):
            return io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+")
        try:
            return io.FileIO(path, "r")
        except (PermissionError, FileNotFoundError):
            raise self._no_access() from None

    def _try_lock(self, file: io.FileIO) -> bool:
        try:  # NFS gives an exclusive lock only to a writer.
            fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno in _NO_LOCKS:
                raise _NoLocks(f"{self._store} has no file locks.") from None
            raise
        return True

    def _sign(self, file: io.FileIO) -> None:
        with contextlib.suppress(OSError):  # The lock holds without it, as on a full disk.
            file.truncate(0)
            file.write(json.dumps(_this_process() | {"token": self._token, "folder": self._folder_inode()}).encode())

    def _folder_inode(self) -> int:
        return self._store.attempt("read", "", self._store.path.stat).st_ino

    def _no_access(self) -> StorageError:
        return StorageError(
            f"cannot lock {self._store}: Permission denied. Check the folder's permissions: it, or the {LOCK_FILE} in "
            "it, is read-only or another user's. Have its owner make it writable for you, give this job a folder of "
            "its own, or only resume from this one (read_only=True, or checkpoint.load_only)."
        )

    def _is_in_place(self, file: io.FileIO) -> bool:
        try:
            return os.path.samestat(os.stat(self._store.path / LOCK_FILE), os.fstat(file.fileno()))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False
            raise


_held_locks: weakref.WeakSet[_FileLock] = weakref.WeakSet()


def _release_in_child() -> None:
    """A forked child, such as a data loader's worker, would keep the lock after its parent has died."""
    for lock in list(_held_locks):
        lock.release()


os.register_at_fork(after_in_child=_release_in_child)


class _Lease:
    """A file that its holder keeps rewriting. One that stays the same is a dead job's; no clocks are compared."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._holder = _this_process() | {"token": uuid.uuid4().hex}
        self._released = threading.Event()
        self._lost_to: dict[str, Any] = {}
        self._busy = threading.Lock()
        self._reachable = True
        self._wait_out_other_holder()
        self._renew(0)
        self.confirm()
        arguments = weakref.ref(self), self._released  # A lease that its owner has dropped must run out.
        threading.Thread(target=_keep_alive, args=arguments, name="stagewise-lease", daemon=True).start()

    def confirm(self) -> None:
        holder = self._lost_to or _parse(self._store.read(LOCK_FILE))
        if holder and holder.get("token") != self._holder["token"]:
            self._lost_to = holder  # For good: the other job has changed the folder, even if it has ended since.
            raise _in_use(self._store, holder)

    def release(self) -> None:
        """A store that does not answer is not waited for: the lease runs out by itself."""
        self._released.set()
        if self._reachable and self._busy.acquire(timeout=_RELEASE_SECONDS):
            with contextlib.suppress(StorageError):
                self.confirm()
                self._store.delete(LOCK_FILE)
            self._busy.release()

    def beat(self, number: int) -> None:
        with self._busy:
            try:
                if not self._released.is_set():
                    self.confirm()
                    self._renew(number)
                self._reachable = True
            except FolderInUseError:
                pass  # The next save raises it.
            except StorageError as error:
                self._reachable = False
                logger.warning("Could not renew the lock on the checkpoint folder: %s", error)

    def _wait_out_other_holder(self) -> None:
        raw = self._store.read(LOCK_FILE)
        holder = _parse(raw)
        if not holder or _died_on_this_host(holder):
            return
        logger.warning(
            "%s is locked by another job. Waiting up to %d s to see if it lives.", self._store, LEASE_SECONDS
        )
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 5)
            self._store.refresh()
            now = self._store.read(LOCK_FILE)
            if now is None:
                return
            if now != raw:
                raise _in_use(self._store, _parse(now))

    def _renew(self, beat: int) -> None:
        self._store.put(LOCK_FILE, json.dumps(self._holder | {"beat": beat}).encode())


def _keep_alive(lease: Callable[[], _Lease | None], released: threading.Event) -> None:
    for number in itertools.count(1):
        if released.wait(HEARTBEAT_SECONDS) or not (held := lease()):
            return
        held.beat(number)
        del held


def _this_process() -> dict[str, Any]:
    """Host names may repeat, so ``pid_space`` says among which processes ``pid`` has its meaning."""
    pid_space = None
    with contextlib.suppress(OSError):
        pid_space = f"{_BOOT_ID.read_text().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return {"host": socket.gethostname(), "pid": os.getpid(), "pid_space": pid_space}


def _died_on_this_host(holder: dict[str, Any]) -> bool:
    here = _this_process()
    same_host = all(holder.get(key) == here[key] for key in ("host", "pid_space"))
    return same_host and isinstance(holder.get("pid"), int) and not psutil.pid_exists(holder["pid"])


def _holder_of(file: io.FileIO) -> dict[str, Any]:
    return _parse(os.pread(file.fileno(), 4096, 0))


def _parse(raw: bytes | None) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(holder := json.loads(raw or b"{}"), dict):
            return holder
    return {}


def _in_use(store: Store, holder: dict[str, Any]) -> FolderInUseError:
    who = printable(f" (process {holder.get('pid')} on {holder.get('host')})") if holder else ""
    own = holder.items() >= _this_process().items()
    stop = "Close this process's earlier Checkpointer" if own else "Stop it"
    return FolderInUseError(f"another running job{who} saves to {store}. {stop}, or give this job a folder of its own.")
