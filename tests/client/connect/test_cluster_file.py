"""Cluster files, as they are written and as people pass them around."""

import base64
import codecs
import json
import pickle
import textwrap
import traceback
from ssl import CERT_REQUIRED

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

import nbcluster
from nbcluster import ClusterError
from nbcluster.client.connect.cluster_file import ClusterFile, read_cluster_file
from nbcluster.client.connecting import resolve, user_name

ADDRESS = "tls://127.0.0.1:9"
# As the first release wrote it. Its key is the number 1, which is nobody's secret.
FORMAT_1 = """{
  "nbcluster-format": 1,
  "address": "tls://teacher.example:8786",
  "listen": "tls://192.0.2.7:8786",
  "certificate": "\
MIIBJzCBzqADAgECAhRGPb0XXlDfmq4Ln9dEL2nt7fRmTjAKBggqhkjOPQQDAjAUMRIwEAYDVQQDDAluYmNsdXN0ZXIwHhcN\
MjYxMTI1MTU1MDMxWhcNMzYxMjIyMTU1MDMxWjAUMRIwEAYDVQQDDAluYmNsdXN0ZXIwWTATBgcqhkjOPQIBBggqhkjOPQMB\
BwNCAARrF9Hy4SxCR/i85uVjpEDydwN9gS3rM6D0oTlF2JjClk/jQuL+Gn+bjufrSnwPnhYrzjNXazFezsu2QGg3v1H1MAoG\
CCqGSM49BAMCA0gAMEUCIQCX2RY42y2OEvPMHXVDHlHV7cj8/2XSup0dBT8jxObhEQIgbthG+X4IvCNe7DSroVIf6oxE+zdl\
hUlytE7dIJp+IAc=",
  "key": "KEY"
}
"""


@pytest.fixture
def written(folder):
    file = ClusterFile.create(ADDRESS, ADDRESS)
    file.write(folder / "cluster.json")
    return file, (folder / "cluster.json").read_text()


def test_format_1_keeps_opening(folder):
    key = ec.derive_private_key(1, ec.SECP256R1()).private_bytes(
        serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "old.json").write_text(FORMAT_1.replace('"KEY', f'"{base64.b64encode(key).decode()}'))
    file = read_cluster_file(folder / "old.json")
    assert (file.address, file.listen) == ("tls://teacher.example:8786", "tls://192.0.2.7:8786")
    assert file.security().get_connection_args("client")["ssl_context"].verify_mode == CERT_REQUIRED


def test_it_is_the_owner_s_alone_and_shows_no_key(written, folder):
    file, text = written
    assert [(p.name, p.stat().st_mode & 0o777) for p in folder.iterdir()] == [
        ("cluster.json", 0o600)
    ]
    security = file.security()
    shown = f"{file!r} {vars(file)} {security!r} {security._repr_html_()}"
    assert json.loads(text)["key"][48:60] not in shown
    with pytest.raises(TypeError, match="stays in the notebook"):
        pickle.dumps(security)


def wrapped(text):
    return "\n".join(
        "\n".join(textwrap.wrap(line, 72, break_on_hyphens=False)) for line in text.splitlines()
    )


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("cluster (1).json", str.encode),
        ("cluster.json.txt", lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()),
        ("workshop", lambda text: text.encode("utf-16")),
        ("Übung.JSON", lambda text: f"\n\n  {wrapped(text)}  \n".encode()),
    ],
)
def test_a_copy_works_however_it_was_saved(written, folder, name, save):
    file, text = written
    (folder / name).write_bytes(save(text))
    assert resolve(f" {name} ") == resolve(folder / name) == file


def with_another_key(text):
    other = ClusterFile.create(ADDRESS, ADDRESS).certificate
    der = base64.b64encode(other.public_bytes(serialization.Encoding.DER)).decode()
    return json.dumps(json.loads(text) | {"certificate": der})


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda text: text[:-30], "is damaged. Get a new copy"),
        (lambda text: text.replace('"', "\u201d"), "is damaged"),
        (lambda text: text.replace('"key": "M', '"key": "'), "is damaged"),
        (lambda text: text.replace("tls://", "tcp://"), "is damaged"),
        (lambda text: text.replace(": 1,", ': "one",'), "is damaged"),
        (with_another_key, "is damaged"),
        (lambda text: text.replace(": 1,", ": 2,"), "has format 2, and this nbcluster reads up"),
        (lambda text: "", "neither a cluster file"),
        (lambda text: "<html>Sign in</html>", "neither a cluster file"),
        (lambda text: "[" * 100_000, "neither a cluster file"),
    ],
)
def test_a_spoilt_copy_gets_its_fix_and_no_traceback_holds_the_key(written, folder, change, advice):
    _, text = written
    (folder / "cluster.json").write_text(change(text))
    with pytest.raises(ClusterError, match=advice) as caught:
        nbcluster.connect("cluster.json")
    ours = traceback.TracebackException(
        caught.type, caught.value, caught.tb.tb_next, capture_locals=True
    )
    assert caught.value.__context__ is None
    assert json.loads(text)["key"][48:60] not in "".join(ours.format())


def test_a_renamed_or_missing_copy_is_pointed_out(written, folder):
    (folder / "cluster.json").rename("cluster (1).json")
    with pytest.raises(ClusterError, match=r"Did you mean cluster \(1\).json"):
        nbcluster.connect("cluster.json")
    with pytest.raises(ClusterError, match=f"Put it in {folder}"):
        nbcluster.connect("monday.txt")


def test_pasted_contents_are_refused_and_not_repeated(written):
    _, text = written
    with pytest.raises(ClusterError, match="Give its path instead") as caught:
        nbcluster.connect(text.replace("\n", ""))
    assert json.loads(text)["key"][48:60] not in str(caught.value)


def test_a_user_s_name_is_the_same_however_it_was_typed():
    assert user_name(" Zoe\u0308\u00a0 K ") == user_name("Zo\u00eb K") == "Zo\u00eb K"
    for name in ("", " ", "a" * 65, "a\x1b[2J", 7):
        with pytest.raises(ClusterError, match="1 to 64 characters"):
            nbcluster.connect(user=name)
