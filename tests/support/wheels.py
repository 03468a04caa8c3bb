"""Small real wheels, and installing them as a user would."""

import base64
import hashlib
import subprocess
import sys
import sysconfig
import zipfile

HERE = f"cp{sysconfig.get_config_var('py_version_nodot')}"
NATIVE = f"{HERE}-{HERE}-{sysconfig.get_platform().replace('-', '_')}"
_EXTENSION = """
#include <Python.h>
extern int answer(void);
static PyObject *call(PyObject *self, PyObject *none) { return PyLong_FromLong(answer()); }
static PyMethodDef methods[] = {{"answer", call, METH_NOARGS, NULL}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", NULL, -1, methods};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""


def wheel(folder, name, version, files, *, tag="py3-none-any", requires=(), entry_points=""):
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": entry_points,
    }
    folder.mkdir(parents=True, exist_ok=True)
    record = f"{info}/RECORD,,\n"
    with zipfile.ZipFile(path := folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        for place, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            record += f"{place},sha256={digest},{len(data)}\n"
            member = zipfile.ZipInfo(place)
            member.external_attr = (0o100755 if "/scripts/" in place else 0o100644) << 16
            archive.writestr(member, data)
        archive.writestr(f"{info}/RECORD", record)
    return path


def install(path, site, *options, by_path=False):
    """By name it counts as having come from an index, and by its path as private."""
    name, version, *_ = path.name.split("-")
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-cache", "--no-index"]
    command += ["--no-deps", "--reinstall", f"--python={sys.executable}", f"--target={site}"]
    what = [path] if by_path else [f"--find-links={path.parent}", f"{name}=={version}"]
    subprocess.run([*command, *options, *what], check=True)


def compiled(folder, answer, library_at):
    """An extension `fast`, and the shared library that it looks for at `library_at`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "answer.c").write_text(f"int answer(void) {{ return {answer}; }}")
    (folder / "fast.c").write_text(_EXTENSION)
    library, gcc = f"libanswer{answer}.so", ["gcc", "-shared", "-fPIC"]
    subprocess.run([*gcc, "answer.c", "-o", library], cwd=folder, check=True)
    links = ["-L.", f"-lanswer{answer}", f"-Wl,-rpath,{library_at}"]
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run([*gcc, include, "fast.c", "-o", "fast.so", *links], cwd=folder, check=True)
    return (folder / "fast.so").read_bytes(), (folder / library).read_bytes()
