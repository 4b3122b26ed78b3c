"""Finds out why TLS keeps a client from a server. gRPC reports that as a server that is down."""

import socket
import ssl

from millpond_core.system.access import ClientAccess
from millpond_core.system.address import Address

_SECONDS = 1.0
_NAME_MISMATCHES = (62, 64)  # OpenSSL's codes for a certificate of another host name or IP address.


def tls_fault(address: Address, access: ClientAccess) -> str | None:
    """Makes a TLS handshake, and sends nothing else.

    Returns the fault and its cure in words, or None if TLS is not at fault or nobody answers.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if access.tls_ca:
        context.load_verify_locations(access.tls_ca)
    else:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    try:
        with socket.create_connection(address, _SECONDS) as plain:
            context.wrap_socket(plain, server_hostname=access.tls_name or address.host).close()
    except ssl.SSLCertVerificationError as error:
        cure = "--tls-name" if error.verify_code in _NAME_MISMATCHES else "--tls-ca"
        return f"has a TLS certificate that cannot be trusted: {error.verify_message} (see {cure})"
    except ssl.SSLError as error:
        if access.tls_ca and error.reason == "WRONG_VERSION_NUMBER":
            return "does not use TLS: give it --tls-cert and --tls-key, or leave out --tls-ca here"
        return None
    except (OSError, UnicodeError):
        return None
    return None if access.tls_ca else "uses TLS: give --tls-ca the certificate to trust"
