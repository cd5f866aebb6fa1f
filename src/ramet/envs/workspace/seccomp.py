"""A seccomp filter against the system calls that would get past a workspace's limits."""

import errno
import platform
import struct

from ramet.envs.bubblewrap import NoSandbox

_MACHINES = ("x86_64", "aarch64")
# Each tuple has a value for each of those machines.
_ARCHITECTURE = (0xC000003E, 0xC00000B7)
_ABSENT = {
    # Memory that neither the disk's size nor the address space counts.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # Keyrings have no namespace, so they are shared with the run and with other episodes.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # A filter cannot see the arguments of these. The C library falls back to `clone`.
    "clone3": (435, 435),
    "io_uring_setup": (425, 425),
}
_CLONE, _UNSHARE, _SOCKET = (56, 220), (272, 97), (41, 198)
_CLONE_NEWUSER = 0x10000000
_AF_VSOCK = 40
_FIRST_X32_CALL = 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


def system_call_filter() -> bytes:
    """As classic BPF. Raises `NoSandbox` on a machine whose system calls are not listed."""
    if platform.machine() not in _MACHINES:
        raise NoSandbox(f"this machine is {platform.machine()}, not {' or '.join(_MACHINES)}")
    machine = _MACHINES.index(platform.machine())
    absent = _step(_RETURN, _FAIL | errno.ENOSYS)
    steps = [_step(_LOAD, _ARCHITECTURE_AT), _step(_IF_EQUAL, _ARCHITECTURE[machine], skip_if_so=1), absent]
    steps += [_step(_LOAD, _NUMBER_AT), _step(_IF_AT_LEAST, _FIRST_X32_CALL, skip_if_not=1), absent]
    for numbers in _ABSENT.values():
        steps += [_step(_IF_EQUAL, numbers[machine], skip_if_not=1), absent]
    # In a user namespace of its own, a program could mount another disk.
    steps += _refusing(_CLONE[machine], _IF_ANY_BIT, _CLONE_NEWUSER)
    steps += _refusing(_UNSHARE[machine], _IF_ANY_BIT, _CLONE_NEWUSER)
    # A virtual machine's sockets to its host ignore the network namespace.
    steps += _refusing(_SOCKET[machine], _IF_EQUAL, _AF_VSOCK)
    return b"".join([*steps, _step(_RETURN, _ALLOW)])


def _refusing(call: int, comparison: int, first_argument: int) -> list[bytes]:
    return [
        _step(_IF_EQUAL, call, skip_if_not=4),
        _step(_LOAD, _FIRST_ARGUMENT_AT),
        _step(comparison, first_argument, skip_if_not=1),
        _step(_RETURN, _FAIL | errno.EPERM),
        _step(_RETURN, _ALLOW),
    ]


def _step(operation: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_so, skip_if_not, value)
