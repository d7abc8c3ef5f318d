"""Makes random file calls in the working directory, and prints what each gave. Usage: SEED COUNT"""

import ctypes
import errno
import fcntl
import os
import random
import stat
import sys

libc = ctypes.CDLL(None, use_errno=True)
chooser = random.Random(int(sys.argv[1]))
pick = chooser.choice
NAMES = ["a", "b", "c"]
OPEN_FLAGS = "CREAT CREAT EXCL TRUNC APPEND NOFOLLOW DIRECTORY NONBLOCK".split()  # noqa: SIM905
top = os.open(".", os.O_PATH)


def path():
    """One that stays in the working directory: no link leads upwards, and nothing has `..`."""
    text = "/".join(pick(NAMES) for _ in range(pick([1, 1, 1, 2, 2, 3])))
    return pick([text] * 12 + [f"{text}/", f"{text}/.", f"./{text}", f"{text}//", "", "x" * 300])


def opening(name, flags, mode):
    fd = os.open(name, flags, mode, dir_fd=top)
    try:
        if flags & os.O_ACCMODE:
            os.write(fd, b"x")
        shown = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK
        return fcntl.fcntl(fd, fcntl.F_GETFL) & shown, describe(os.fstat(fd))
    finally:
        os.close(fd)


def renaming(old, new, flags):
    if libc.renameat2(top, old.encode(), top, new.encode(), flags):
        raise OSError(ctypes.get_errno(), "")


def linking(old, new, follow):
    os.link(old, new, src_dir_fd=top, follow_symlinks=follow)


def describe(status):
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    return stat.filemode(status.st_mode), size, status.st_nlink


def choose():
    flags = pick([os.O_RDONLY, os.O_WRONLY, os.O_RDWR])
    for name in chooser.sample(OPEN_FLAGS, pick([0, 1, 2, 3])):
        flags |= getattr(os, f"O_{name}")
    mode = pick([0o777, 0o755, 0o700, 0o1777])
    return pick([
        *[(opening, path(), flags, mode)] * 4,
        *[(os.mkdir, path(), mode)] * 2,
        (os.rmdir, path()),
        (os.unlink, path()),
        (os.symlink, pick([*NAMES, "a/b", "c/", ""]), path()),
        (renaming, path(), path(), pick([0, 0, 1, 2, 3])),
        (linking, path(), path(), pick([True, False])),
        (os.truncate, path(), pick([0, 5, -1])),
        (os.chmod, path(), mode),
        (os.utime, path(), (1, 2)),
        (os.umask, pick([0o022, 0o077, 0])),
    ])  # fmt: skip


os.umask(0o022)
for _ in range(int(sys.argv[2])):
    call, *arguments = choose()
    try:
        result = call(*arguments)
    except OSError as error:
        result = errno.errorcode[error.errno]
    print(call.__name__, [str(it)[:20] for it in arguments], result)
