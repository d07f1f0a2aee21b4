"""An S3 server on loopback, and an object store in a folder that records its operations and can be made to fail."""

import logging
import os
import secrets
from pathlib import Path

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


def s3_environment(endpoint):
    """Dummy keys, and no way to find any other keys or any other host."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture(scope="session")
def s3_endpoint():
    """moto's. To try another server, start it on loopback and put its port into S3_TEST_PORT."""
    if "S3_TEST_PORT" in os.environ:
        yield f"http://127.0.0.1:{int(os.environ['S3_TEST_PORT'])}"
        return
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


def use_s3(endpoint):
    """Call it in each process that is to reach the server."""
    os.environ.update(s3_environment(endpoint))
    fsspec.config.conf["s3"] = {"endpoint_url": endpoint, "key": "testing", "secret": "testing"}
    return fsspec.filesystem("s3", use_listings_cache=False)  # the instance that distgroups gets


@pytest.fixture
def bucket(s3_endpoint):
    """The URL of a new, empty bucket."""
    name = f"test-{secrets.token_hex(4)}"
    use_s3(s3_endpoint).mkdir(name)
    yield f"s3://{name}"
    del fsspec.config.conf["s3"]


class ObjectStore(AbstractFileSystem):
    """`store:///some/folder/key`. A file appears whole, a folder is only a prefix, and nothing is renamed or copied.

    It keeps listings as adlfs does: `info` answers from that of the parent, which invalidating a path leaves.

    Set `ObjectStore.before` to a function of the operation and the path. For "put" it may return a length to keep.
    """

    protocol = "store"
    root_marker = "/"
    cachable = False

    @staticmethod
    def before(operation, path):
        return None

    def ls(self, path, detail=True, **kwargs):
        if (cached := self.dircache.get(path)) is not None:
            return cached
        ObjectStore.before("list", path)
        found = [entry for entry in map(self._describe, Path(path).iterdir()) if entry is not None]
        if found:
            self.dircache[path] = found
        return found

    def invalidate_cache(self, path=None):
        if path is None:
            self.dircache.clear()
        else:
            self.dircache.pop(path, None)

    def info(self, path, **kwargs):
        if (cached := self._ls_from_cache(path)) is not None:
            return next((entry for entry in cached if entry["name"] == path), {"name": path, "type": "directory"})
        ObjectStore.before("head", path)
        entry = self._describe(Path(path))
        if entry is None:
            raise FileNotFoundError(path)
        return entry

    def exists(self, path, **kwargs):
        return os.path.exists(path)

    def cat_file(self, path, start=None, end=None, **kwargs):
        ObjectStore.before("get", path)
        ObjectStore.bytes_read += end - start
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(end - start)

    bytes_read = 0

    def rm_file(self, path):
        if os.path.exists(path):
            ObjectStore.before("delete", path)
            os.unlink(path)

    def _open(self, path, mode="rb", **kwargs):
        assert mode == "wb"
        return _Upload(self, path, mode, block_size=1 << 40)

    @staticmethod
    def _describe(path):
        try:
            if not path.is_dir():
                is_hidden = path.suffix == ".uploading"
                return None if is_hidden else {"name": str(path), "type": "file", "size": path.stat().st_size}
        except FileNotFoundError:
            return None
        has_files = any(names for _, _, names in os.walk(path))
        return {"name": str(path), "type": "directory", "size": 0} if has_files else None


class _Upload(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        length = ObjectStore.before("put", self.path)
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        Path(f"{self.path}.uploading").write_bytes(self.buffer.getvalue()[:length])
        os.rename(f"{self.path}.uploading", self.path)


fsspec.register_implementation("store", ObjectStore, clobber=True)


def files_in(folder):
    """But for the claims, and for the unfinished uploads of killed ranks, which no listing of a store shows."""
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith(".distgroups-")]
    return sorted(str(path.relative_to(folder)) for path in paths if path.suffix != ".uploading")
