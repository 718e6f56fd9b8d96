"""A run's certificate and its sites' credentials. The run's folder keeps only a digest of each credential."""

import datetime
import hashlib
import hmac
import importlib.util
import os
import re
import secrets
import tomllib
from pathlib import Path
from typing import Annotated, Self

import tomli_w
from pydantic import BaseModel, Field, ValidationError

from mpifgm.errors import Refusal

CERTIFIED_NAME = "mpifgm"  # a site trusts one certificate, so the address may be any that reaches the coordinator
MOST_SITES = 999
VIA_VARIABLE = "MPIFGM_VIA"
_SCHEMES = ("unix", "unix-abstract", "vsock", "xds", "dns", "ipv4", "ipv6")  # gRPC would not take these for hosts.
_FOLDER, _IDENTITY = "invitations", "identity.pem"
_LARGEST_FILE = 1 << 16
_CERTIFICATE = r"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----\s*"


def need_grpc() -> None:
    if not all(map(importlib.util.find_spec, ("grpc", "cryptography"))):
        raise Refusal('Sites that dial in need the grpc extra. In a clone of mpifgm, run: pip install ".[grpc]"')


def checked_address(address: str) -> str:
    match = re.fullmatch(r"(\[[\da-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address.strip(), re.ASCII)
    if not match or not 0 < int(match[2]) < 1 << 16 or match[1].lower() in _SCHEMES:
        raise Refusal(f"{address!r} is not HOST:PORT. Write it like node7.example.org:7700.")
    return match[0]


class Invitation(BaseModel):
    format: int = 1
    name: str
    site: Annotated[int, Field(ge=1, le=MOST_SITES)]
    address: str
    token: Annotated[str, Field(pattern=r"^[\w-]{20,100}$", repr=False)]
    certificate: Annotated[str, Field(pattern=f"^{_CERTIFICATE}$")]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open(encoding="utf-8-sig") as file:
                invitation = cls.model_validate(tomllib.loads(file.read(_LARGEST_FILE)))
        except OSError as error:
            raise Refusal(f"Cannot read the invitation {path} ({error.strerror}). Check the path.") from None
        except (UnicodeError, tomllib.TOMLDecodeError, ValidationError, RecursionError):
            raise Refusal(f"{path} is not a whole invitation. Copy what `mpifgm invite` printed again.") from None
        if invitation.format > 1:
            raise Refusal(f"{path} is from a newer mpifgm. Upgrade to use it.")
        return invitation.model_copy(update={"address": checked_address(invitation.address)})

    @classmethod
    def to_dial(cls, path: Path, via: str | None = None) -> Self:
        need_grpc()
        return cls.read(path).via(via or os.environ.get(VIA_VARIABLE))

    _via: str | None = None

    def via(self, address: str | None) -> Self:
        """The same invitation, to be dialled at another address, such as that of a tunnel."""
        self._via = checked_address(address) if address else None
        return self

    @property
    def dialled(self) -> str:
        return self._via or self.address

    @property
    def server_name(self) -> str:
        """For TLS. It is the coordinator's own name if the certificate has that, so that an ingress can route by it."""
        from cryptography import x509

        try:
            extensions = x509.load_pem_x509_certificate(self.certificate.encode()).extensions
        except ValueError:
            raise Refusal("The invitation's certificate is damaged. Copy what `mpifgm invite` printed again.") from None
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value.get_values_for_type(x509.DNSName)
        return host if (host := _host_name(self.address)) and host in names else CERTIFIED_NAME

    @property
    def run(self) -> str:
        """Tells runs apart, and is no secret."""
        return _digest("".join(self.certificate.split()))[:16]

    def toml(self) -> str:
        heading = "# An invitation to an mpifgm run. Whoever has it can train as this site, so keep it secret.\n"
        return heading + tomli_w.dumps(self.model_dump(), multiline_strings=True)


class Invitee(BaseModel):
    name: str
    token_digest: str | None  # none once it is revoked


class Invitations:
    """A file for each site, so that they can be given and revoked while the run goes."""

    def __init__(self, out: Path) -> None:
        self.out, self._folder = out, out / _FOLDER

    def all(self) -> dict[int, Invitee]:
        sites = sorted(int(path.stem) for path in self._folder.glob("[1-9]*.json"))
        return {site: invitee for site in sites if (invitee := self._invitee(site))}

    @property
    def are_in_place(self) -> bool:
        return (self._folder / _IDENTITY).exists()

    def admits(self, site: int, token: str) -> bool:
        invitee = self._invitee(site)
        return bool(invitee and invitee.token_digest and hmac.compare_digest(invitee.token_digest, _digest(token)))

    def give(self, name: str, address: str) -> Invitation:
        """A name that was revoked gets its old number back."""
        if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
            raise Refusal(f"{name!r} is no name for a site. Use up to 64 letters, digits, dots and dashes.")
        address, token = checked_address(address), secrets.token_urlsafe(32)
        certificate = self.identity(_host_name(address))[1].decode()
        record, site = Invitee(name=name, token_digest=_digest(token)).model_dump_json(), 0
        while not site:  # two may be given at once
            invitees = self.all()
            site = self._number(name, invitees) or len(invitees) + 1
            if site in invitees and invitees[site].token_digest:
                raise Refusal(f"{name} has an invitation already. Choose another name, or revoke that one first.")
            if site > MOST_SITES:
                raise Refusal(f"A run can invite {MOST_SITES} sites. Join several machines into one site.")
            site *= self._store(f"{site}.json", record, replacing=site in invitees)
        return Invitation(name=name, site=site, address=address, token=token, certificate=certificate)

    def revoke(self, name: str) -> None:
        invitees = self.all()
        if not (site := self._number(name, invitees)):
            known = ", ".join(invitee.name for invitee in invitees.values()) or "none"
            raise Refusal(f"{self._folder.parent} has no invitation named {name!r}. It has: {known}.")
        revoked = Invitee(name=invitees[site].name, token_digest=None)
        self._store(f"{site}.json", revoked.model_dump_json(), replacing=True)

    def forget_all(self) -> None:
        for site in self.all():
            (self._folder / f"{site}.json").unlink()

    def identity(self, host: str | None = None) -> tuple[bytes, bytes]:
        """The run's private key and certificate, which are made at the first call."""
        if not (self._folder / _IDENTITY).exists():
            self._store(_IDENTITY, _new_identity(host), replacing=False)
        key, mark, rest = (self._folder / _IDENTITY).read_bytes().partition(b"-----BEGIN CERTIFICATE-----")
        return key, mark + rest

    def _number(self, name: str, invitees: dict[int, Invitee]) -> int:
        return next((site for site, invitee in invitees.items() if invitee.name.casefold() == name.casefold()), 0)

    def _invitee(self, site: int) -> Invitee | None:
        try:
            return Invitee.model_validate_json((self._folder / f"{site}.json").read_bytes())
        except FileNotFoundError:
            return None

    def _store(self, name: str, text: str, replacing: bool) -> bool:
        """Whole or not at all, and for its owner alone. False if it was there, and is not to be replaced."""
        draft = self._folder / f".{secrets.token_hex(8)}"
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            draft.touch(0o600)
            draft.write_text(text, "utf-8")
            (os.replace if replacing else os.link)(draft, self._folder / name)
            draft.unlink(missing_ok=True)
        except OSError as error:
            if not (isinstance(error, FileExistsError) and draft.exists()):
                raise Refusal(f"Cannot write to {self._folder} ({error.strerror}). Choose another folder.") from error
            draft.unlink()
            return False
        return True


def _host_name(address: str) -> str | None:
    """It is None where the address is a number."""
    host = address.rpartition(":")[0].lower()
    return host if re.fullmatch(r"([a-z\d-]+\.)*[a-z][a-z\d-]*", host) else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _new_identity(host: str | None) -> str:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, CERTIFIED_NAME)])
    valid = now - datetime.timedelta(days=2), now + datetime.timedelta(days=3650)  # clocks differ
    hosts = x509.SubjectAlternativeName([x509.DNSName(each) for each in {CERTIFIED_NAME, host or CERTIFIED_NAME}])
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *valid)
    certificate = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (private + certificate.public_bytes(pem)).decode()
