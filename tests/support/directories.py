"""A real LDAP server and a real OpenID Connect provider on loopback, from Debian's packages."""

import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.services import running
from tests.support.waiting import free_port, is_listening, wait_for

SBIN_PATH = f"{os.environ['PATH']}:/usr/sbin"
PASSWORD = "the directory's pässword"


class Slapd:
    BASE = "dc=example,dc=org"
    MANAGER = f"cn=manager,{BASE}"

    def __init__(self, port):
        import ldap.modlist

        self._entry = ldap.modlist.addModlist
        self._link = ldap.initialize(f"ldap://127.0.0.1:{port}")
        self._link.simple_bind_s(self.MANAGER, "manager")
        self.env = {
            "GPUYARD_LDAP_URL": f"ldap://127.0.0.1:{port}",
            "GPUYARD_LDAP_BIND_DN": self.MANAGER,
            "GPUYARD_LDAP_BIND_PASSWORD": "manager",
            "GPUYARD_LDAP_USER_BASE": self.BASE,
        }
        self.add("", objectClass=["dcObject", "organization"], o=["example"])

    def dn(self, name):
        return f"{name},{self.BASE}".lstrip(",")

    def add(self, name, **attributes):
        encoded = {key: [v.encode() for v in values] for key, values in attributes.items()}
        self._link.add_s(self.dn(name), self._entry(encoded))

    def delete(self, name):
        self._link.delete_s(self.dn(name))

    def user(self, name):
        facts = {"cn": [name], "sn": [name], "mail": [f"{name}@example.org"]}
        self.add(f"uid={name}", objectClass=["inetOrgPerson"], userPassword=[PASSWORD], **facts)

    def group(self, name, *members):
        self.add(f"cn={name}", objectClass=["groupOfNames"], member=list(map(self.dn, members)))


@contextmanager
def ldap_server(folder):
    """It offers STARTTLS with `folder`/cert.pem, which is its own authority."""
    port, folder = free_port(), Path(folder)
    certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    certify += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(certify.split(), cwd=folder, check=True, capture_output=True)
    schemas = ("core", "cosine", "nis", "inetorgperson")
    lines = [f"include /etc/ldap/schema/{name}.schema" for name in schemas]
    lines += [f"TLSCertificateFile {folder}/cert.pem", f"TLSCertificateKeyFile {folder}/key.pem"]
    lines += ["modulepath /usr/lib/ldap", "moduleload back_mdb", "database mdb", "dbnosync"]
    lines += [f"directory {folder}", f"suffix {Slapd.BASE}", f"rootdn {Slapd.MANAGER}"]
    (folder / "slapd.conf").write_text("\n".join([*lines, "rootpw manager", ""]))
    slapd = [shutil.which("slapd", path=SBIN_PATH), "-d", "0", "-f", folder / "slapd.conf"]
    with running([*slapd, "-h", f"ldap://127.0.0.1:{port}"], signal.SIGKILL):
        wait_for(lambda: is_listening(port))
        yield Slapd(port)


class Glewlwyd:
    SCHEMA = Path("/usr/share/dbconfig-common/data/glewlwyd/install/sqlite3")

    def __init__(self, url, callback):
        self.url = url
        self.env = {
            "GPUYARD_OIDC_URL": f"{url}/api/oidc",
            "GPUYARD_OIDC_CLIENT_ID": "gpuyard",
            "GPUYARD_OIDC_CLIENT_SECRET": "the-clients-secret",
            "GPUYARD_OIDC_SCOPES": " ,",
            "GPUYARD_OIDC_NAME": "Campus ID",
        }
        self._admin = self.session("admin", "password")  # as the schema makes it
        users = self._ask("GET", "mod/user/database").json()
        for claim in ("groups", "handle"):
            rights = {"multiple": claim == "groups", "read": True, "write": True}
            users["parameters"]["data-format"][claim] = rights
        self._ask("PUT", "mod/user/database", users)
        self._ask("PUT", "mod/user/database/reset")
        plugin = {"module": "oidc", "name": "oidc", "display_name": "oidc"}
        self._ask("POST", "mod/plugin/", {**plugin, "parameters": self._parameters()})
        client = {
            "client_id": "gpuyard",
            "name": "gpuyard",
            "confidential": True,
            "client_secret": self.env["GPUYARD_OIDC_CLIENT_SECRET"],
            "redirect_uri": [callback],
            "authorization_type": ["code"],
            "token_endpoint_auth_method": ["client_secret_post"],
        }
        self._ask("POST", "client/", client)

    def _parameters(self):
        key, pem = rsa.generate_private_key(65537, 2048), serialization.Encoding.PEM
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        public = serialization.PublicFormat.SubjectPublicKeyInfo
        claims = {"groups": "groups", "preferred_username": "handle"}
        return {
            "iss": self.env["GPUYARD_OIDC_URL"],
            "jwt-type": "rsa",
            "jwt-key-size": "256",
            "key": key.private_bytes(pem, *plain).decode(),
            "cert": key.public_key().public_bytes(pem, public).decode(),
            **{f"{what}-duration": 600 for what in ("access-token", "refresh-token", "code")},
            "auth-type-code-enabled": True,
            **{
                f"auth-type-{kind}-enabled": False
                for kind in ("token", "id-token", "none", "password", "client", "refresh")
            },
            "pkce-allowed": True,
            "pkce-required": True,
            "secret-type": "public",
            "email-claim": "mandatory",
            "claims": [
                {"name": name, "user-property": source, "type": "string", "mandatory": True}
                for name, source in claims.items()
            ],
        }

    def _ask(self, method, path, body=None):
        return self._admin.request(method, path, json=body).raise_for_status()

    def session(self, name, password=PASSWORD):
        browser = httpx.Client(base_url=f"{self.url}/api/")
        browser.post("auth/", json={"username": name, "password": password}).raise_for_status()
        return browser

    def user(self, name, groups=(), handle=None):
        """Made or changed. `handle` is the name that it tells its clients."""
        facts = {"email": f"{name}@example.org", "groups": list(groups), "handle": handle or name}
        facts |= {"username": name, "password": PASSWORD, "scope": ["openid", "g_profile"]}
        if self._admin.get(f"user/{name}").is_success:
            self._ask("PUT", f"user/{name}", facts)
        else:
            self._ask("POST", "user/", facts)

    def consent(self, name, authorization_url):
        """What its sign-in page does. Returns where it sends the browser back to."""
        with closing(self.session(name)) as browser:
            browser.put("auth/grant/gpuyard", json={"scope": "openid"}).raise_for_status()
            return browser.get(f"{authorization_url}&g_continue").headers["location"]


@contextmanager
def oidc_provider(folder, callback, more_config=""):
    port, folder = free_port(), Path(folder)
    with closing(sqlite3.connect(folder / "glewlwyd.db")) as database:
        database.executescript(f"PRAGMA synchronous=OFF; {Glewlwyd.SCHEMA.read_text()}")
    modules = {"user": "user", "client": "client", "user_auth_scheme": "scheme", "plugin": "plugin"}
    (folder / "glewlwyd.conf").write_text(
        f"""port={port}
        bind_address="127.0.0.1"
        external_url="http://127.0.0.1:{port}"
        login_url="login.html"
        api_prefix="api"
        log_mode="file"
        log_file="{folder}/glewlwyd.log"
        cookie_secure=0
        database={{ type="sqlite3"; path="{folder}/glewlwyd.db"; }}
        {more_config}
        """
        + "".join(f'{k}_module_path="/usr/lib/glewlwyd/{v}"\n' for k, v in modules.items())
    )
    with running(["glewlwyd", "-c", folder / "glewlwyd.conf"], signal.SIGKILL) as process:
        wait_for(lambda: is_listening(port) or process.poll() is not None)
        yield Glewlwyd(f"http://127.0.0.1:{port}", callback)
