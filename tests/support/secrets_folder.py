"""Tokens and certificates in a folder, laid out and replaced as Kubernetes does a secret."""

import itertools
import ssl

import trustme

WRITE = "write-5f0c2b7d9e41a6c38b"
READ = "read-a17e64c0d25b98f37c"


def identity(ca, prefix="tls", name="127.0.0.1", **options):
    """The files of a certificate that `ca` signs, for servers and clients."""
    leaf = ca.issue_cert(name, **options)
    chain = b"".join(pem.bytes() for pem in leaf.cert_chain_pems)
    return {f"{prefix}_cert": chain, f"{prefix}_key": leaf.private_key_pem.bytes()}


class SecretsFolder:
    def __init__(self, folder):
        self.ca = trustme.CA()
        self._folder = folder
        self._files = {}
        self._versions = itertools.count()
        self.update(
            token=WRITE + "\n",
            read_token=READ + "\n",
            ca=self.ca.cert_pem.bytes(),
            **identity(self.ca),
            # Through an intermediate, so that the chain must be sent.
            **identity(self.ca.create_child_ca(), "client", "worker"),
        )

    def __getitem__(self, name):
        return self._folder / name

    def update(self, **files):
        """Replaces all at once, by swapping a link. None leaves a link that leads nowhere."""
        self._files |= files
        version = self._folder / f"..{next(self._versions)}"
        version.mkdir(parents=True)
        for name, content in self._files.items():
            if content is not None:
                (version / name).write_bytes(
                    content if type(content) is bytes else content.encode()
                )
            if not self[name].is_symlink():
                self[name].symlink_to(f"..data/{name}")
        self["..new"].symlink_to(version.name)
        self["..new"].replace(self["..data"])

    def flags(self, *kinds):
        """For a server with any of "token", "tls" and "mutual"."""
        files = {}
        if "token" in kinds:
            files |= {"token-file": "token", "read-token-file": "read_token"}
        if "tls" in kinds or "mutual" in kinds:
            files |= {"tls-cert": "tls_cert", "tls-key": "tls_key", "tls-ca": "ca"}
        if "mutual" in kinds:
            files |= {"tls-client-ca": "ca"}
        return [f"--{flag}={self[name]}" for flag, name in files.items()]

    def arguments(self, *kinds):
        """For paramd.connect to such a server."""
        files = {}
        if "token" in kinds:
            files |= {"token_file": "token"}
        if "tls" in kinds or "mutual" in kinds:
            files |= {"tls_ca": "ca"}
        if "mutual" in kinds:
            files |= {"tls_cert": "client_cert", "tls_key": "client_key"}
        return {argument: self[name] for argument, name in files.items()}

    def context(self, prefix=None):
        """For HTTPS, with that certificate."""
        context = ssl.create_default_context(cafile=self["ca"])
        if prefix is not None:
            context.load_cert_chain(self[f"{prefix}_cert"], self[f"{prefix}_key"])
        return context
