"""The filter that refuses the system calls which reach past a sandbox's namespaces or limits."""

import errno
import socket
import struct

# The numbers are those of the kernel's `asm/unistd.h`, in the order of `_ARCHITECTURES`.
_REFUSED = {
    # The user's kernel keyring is inherited.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # These hold memory that belongs to no process, where the memory limit cannot see it.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # This opens sockets without the call that is checked below.
    "io_uring_setup": (425, 425),
}
_SOCKET = (41, 198)
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
MACHINES = tuple(_ARCHITECTURES)
_AF_NETLINK = 16
# A network namespace confines these. It does not confine a virtual machine's sockets to its host.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, _AF_NETLINK)

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_FIRST_X32_CALL = 0x40000000


def program(machine: str) -> bytes:
    """Classic BPF, as `bwrap --seccomp` takes it. A jump gives the instructions to skip if true, and if false."""
    column = MACHINES.index(machine)
    refuse, allow = (_RETURN, 0, 0, _ERRNO | errno.ENOSYS), (_RETURN, 0, 0, _ALLOW)
    code = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _ARCHITECTURES[machine]), refuse]
    code += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), refuse]
    for numbers in _REFUSED.values():
        code += [(_IF_EQUAL, 0, 1, numbers[column]), refuse]
    code += [(_IF_EQUAL, 1, 0, _SOCKET[column]), allow, (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    for family in _FAMILIES:
        code += [(_IF_EQUAL, 0, 1, family), allow]
    code += [(_RETURN, 0, 0, _ERRNO | errno.EAFNOSUPPORT)]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in code)
