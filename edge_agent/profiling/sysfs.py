"""Read the kernel's one-value files."""

from pathlib import Path

ROOT = Path("/")


def read_text_value(path: Path) -> str | None:
    """Return a file's text, or None if it is missing, forbidden or belongs to a dead sensor."""
    try:
        # Unbuffered, because an Orin's dead thermal zones answer EAGAIN, which reads as None.
        with path.open("rb", buffering=0) as file:
            data = file.read(4096)
    except OSError:
        return None
    return data.decode(errors="replace").strip("\0\n ") if data else None


def read_number(path: Path) -> int | None:
    """Return the integer in the file `path`, or None if it is unreadable."""
    try:
        return int(read_text_value(path) or "")
    except ValueError:
        return None
