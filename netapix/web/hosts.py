"""Which names in a request's Host header a server answers to.

A foreign page can point its own name at loopback (DNS rebinding), and then read what a server there replies. The
browser still sends that name as the Host, by which such a request is told apart. An IP address cannot be misused so.
"""

import fnmatch
import ipaddress
import re
from collections.abc import Sequence

ANY_HOST = "*"


def host_name(host: str) -> str:
    """A Host header's name or address, without its port."""
    host = host.strip().lower()
    if _is_ip_address(host):  # a bare IPv6 address, whose colons mark no port
        return host
    return re.sub(r":[0-9]*$", "", host).removesuffix(".").strip("[]")


def allowed_hosts(listening_ip: str, listening_name: str, named: Sequence[str]) -> list[str]:
    """The patterns of the names to answer to. Beyond loopback that is any name, unless the user has `named` some."""
    address = ipaddress.ip_address(listening_ip)
    is_loopback = (getattr(address, "ipv4_mapped", None) or address).is_loopback
    if not (is_loopback or named):
        return [ANY_HOST]
    return [host_name(name) for name in ("localhost", listening_name, *named)]


def is_allowed(host: str, patterns: Sequence[str]) -> bool:
    name = host_name(host)
    return _is_ip_address(name) or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
