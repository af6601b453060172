"""A clone made without Git LFS holds small text files in place of the real ones."""

FAULT = "is a Git LFS pointer, not the file itself"
HINT = "Run `git lfs pull` in its repository."
SIZES = range(100, 200)


def is_pointer(data: bytes) -> bool:
    return data.startswith(b"version https://git-lfs.github.com/spec/")
