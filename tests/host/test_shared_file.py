import os

from bench.host.shared_file import SharedFile, contents_of


def test_a_file_in_memory_needs_no_memfd_create_of_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    shared = SharedFile.in_memory(b"weights")
    assert contents_of(shared.fd) == b"weights"
    assert not os.get_inheritable(shared.fd)
    shared.close()
