"""Python packages that a test makes, and an index on loopback that serves them."""

import base64
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def wheel(name, version="1.0", needs=()):
    """Its file name and content. It has one module, and a command that prints its version."""
    info = f"{name}-{version}.dist-info"
    requires = "".join(f"Requires-Dist: {need}\n" for need in needs)
    files = {
        f"{name}.py": f"VERSION = {version!r}\ndef main():\n    print({name!r}, VERSION)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name}-tool = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return f"{name}-{version}-py3-none-any.whl", content.getvalue()


def source_files(name, code):
    """Of a package whose build runs `code`, which may add to `found`. Its module then has that as FOUND."""
    file_name, content = wheel(name)
    backend = f"""\
import io, os, zipfile
def build_wheel(folder, *_, **__):
    found = {{}}
    exec({code!r}, {{"found": found, "os": os}})
    old, added = zipfile.ZipFile(io.BytesIO({content!r})), f"FOUND = {{found!r}}".encode()
    with zipfile.ZipFile(f"{{folder}}/{file_name}", "w") as new:
        for path in old.namelist():
            new.writestr(path, old.read(path) + added * path.endswith(".py"))
    return {file_name!r}
"""
    project = f'[project]\nname = "{name}"\nversion = "1.0"\n'
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    return {"pyproject.toml": project + system, "backend.py": backend}


def sdist(name, code):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for path, text in source_files(name, code).items():
            member = tarfile.TarInfo(f"{name}-1.0/{path}")
            member.size, member.mtime = len(text.encode()), 10**9
            archive.addfile(member, io.BytesIO(text.encode()))
    return f"{name}-1.0.tar.gz", content.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


class PackageIndex:
    """It wants its `password`. `asked` lists the paths requested, and `held` ones wait for release."""

    user, password = "builder", "only-the-node-knows"

    def __init__(self):
        self.files, self.asked, self.held = {}, [], {}
        index, login = self, base64.b64encode(f"{self.user}:{self.password}".encode()).decode()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if self.headers["Authorization"] != f"Basic {login}":
                    return self.send_error(401)
                body = index._body(self.path)
                if body is None:
                    return self.send_error(404)
                self.send_response(200)
                self.send_header("Content-Type", "text/html")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                return self.wfile.write(body) if self.command == "GET" else None

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None
        self.origin = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.origin}/simple"
        self.url_with_login = self.url.replace("://", f"://{self.user}:{self.password}@")
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def add(self, *packages):
        self.files.update(packages)

    def hold(self, name):
        """Set the event to let its page be served."""
        return self.held.setdefault(f"/simple/{name}/", threading.Event())

    def times_asked(self, name):
        return self.asked.count(f"/simple/{name}/")

    def close(self):
        for event in self.held.values():
            event.set()
        self._server.shutdown()
        self._server.server_close()

    def _body(self, path):
        self.asked.append(path)
        if path in self.held:
            self.held[path].wait()
        kind, _, name = path.strip("/").partition("/")
        if kind != "simple":
            return self.files.get(name)
        found = [file for file in self.files if file.startswith(f"{name}-")]
        return "".join(f'<a href="{self.origin}/files/{file}">{file}</a>' for file in found).encode() or None
