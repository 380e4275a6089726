"""Sign files with Content Credentials, under a certificate authority that is generated for each file."""

from datetime import UTC, datetime, timedelta

import c2pa
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

SOURCE_TYPES = "http://cv.iptc.org/newscodes/digitalsourcetype/"
SIGNER = "Test signer"


def _make_certificate(name, key, issuer, issuer_key):
    is_authority = key is issuer_key
    now = datetime.now(UTC)
    subject_name = x509.Name.from_rfc4514_string(f"CN={name},O={name}")
    issuer_name = x509.Name.from_rfc4514_string(f"CN={issuer},O={issuer}")
    usage = x509.KeyUsage(not is_authority, False, False, False, False, is_authority, is_authority, False, False)
    builder = (
        x509.CertificateBuilder(issuer_name, subject_name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False)
    )
    if not is_authority:
        builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.EMAIL_PROTECTION]), critical=True)
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


def sign_file(source, target, source_type="digitalCapture", tool="Test camera", remote=None):
    """Write a signed copy of `source` to `target`.

    If `source_type` is None, the manifest records an edit. If `remote` is set, the file holds only that URL.
    """
    root_key = ec.generate_private_key(ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    chain = _make_certificate(SIGNER, key, "Test root", root_key)
    chain += _make_certificate("Test root", root_key, "Test root", root_key)
    signer = c2pa.Signer.from_callback(
        lambda data: key.sign(data, ec.ECDSA(hashes.SHA256())), c2pa.C2paSigningAlg.ES256, chain
    )
    action = {"action": "c2pa.created", "digitalSourceType": f"{SOURCE_TYPES}{source_type}"}
    assertions = [{"label": "c2pa.actions", "data": {"actions": [action]}}] if source_type else []
    with signer, c2pa.Builder({"claim_generator_info": [{"name": tool}], "assertions": assertions}) as builder:
        if source_type is None:
            builder.set_intent(c2pa.C2paBuilderIntent.EDIT)
        if remote:
            builder.set_remote_url(remote)
            builder.set_no_embed()
        builder.sign_file(source, target, signer)
    return target


def flip_bit(source, target, after=b"mdat", distance=2000):
    """Copy `source` to `target`, and flip one bit `distance` bytes past the last occurrence of `after`."""
    content = bytearray(source.read_bytes())
    content[content.rindex(after) + distance] ^= 1
    target.write_bytes(content)
    return target
