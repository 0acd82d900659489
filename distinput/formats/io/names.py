"""What names alone tell: patterns, compression, which files are data, and which part of a URL is secret."""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_MAX_EXPANSIONS = 1_000_000
_COMPRESSION_BY_SUFFIX = {
    "gz": "gzip",
    "gzip": "gzip",
    "tgz": "gzip",
    "zlib": "zlib",
    "zz": "zlib",
    "bz2": "bz2",
    "xz": "xz",
    "lzma": "xz",
    "zst": "zstd",
    "zstd": "zstd",
    "lz4": "lz4",
}
# Markers go by name, since data may begin with an underscore too, as a camera's _DSC0001.JPG does.
_MARKER = re.compile(
    r"(^|/)(\.[^/]*|_SUCCESS|_(common_|spark_)?metadata|_(started|committed)_[^/]*|_temporary|_delta_log"
    r"|_change_data|[^/]*_\$folder\$|__MACOSX|Thumbs\.db|desktop\.ini)(/|$)"
)
_DOCUMENT = re.compile(
    r"(^|/)((?i:readme|licen[cs]e)|README[_.-][\w-]+\.md|LICENSE-[A-Z\d.-]+|COPYING|NOTICE|CITATION"
    r"|CHANGELOG|(MD5|SHA\d+)SUMS|dataset_(infos?|dict)\.json)(?i:\.(md|txt|rst|cff|html))?$"
)
_SUMMARY = re.compile(
    r"(^|[/_.-])(stats|statistics|index|info|manifest|meta|metadata|state|features|sizes)\.json$"
)
_SUFFIXES_BY_SOURCE = {
    "from_text": "txt",
    "from_csv": "csv tsv",
    "from_jsonl": "jsonl ndjson json",
    "from_parquet": "parquet parq pq",
    "from_tfrecord": "tfrecord tfrecords tfrec",
    "from_tar": "tar tgz",
    "from_tokens": "bin npy",
}
_SIDE_SUFFIXES = {"idx", "index", "tfindex", "crc", "md5", "sha256"}  # never data beside shards
_TEXT_SUFFIXES = {"md", "py", "sh", "yaml", "yml", "log", "csv", "tsv", "json", "jsonl", "ndjson"}
_BINARY_SUFFIXES = {"parquet", "tar", "tfrecord", "npy", "npz", "pkl", "pdf", "png", "jpg"}
_WILDCARD = re.compile(r"[*?\[]")
_PASSWORD = re.compile(r"(://[^/@:]*):[^/]*@")
_SIGNING = re.compile(
    r"^x-(amz|goog|oss)-|^s(v|s|rt|p|e|t|ip|pr|r|i|dd|es|k[a-z]+)$|^(sig|auth|policy|key-pair-id|jwt)$"
    r"|signature|token|credential|secret|password|expires|hmac|authorization|(api|access).?(key|id)",
    re.IGNORECASE,
)


class Match(NamedTuple):
    url: str  # or an absolute path
    size: int
    depth: int
    version: Any
    store: Any = None
    key: str = ""


def expand_braces(pattern: str) -> list[str]:
    """`shard-{00..99}.tar` and `{train,test}.csv`, as a shell expands them."""
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    import bracex

    try:
        return bracex.expand(pattern, keep_escapes=True, limit=_MAX_EXPANSIONS)
    except bracex.ExpansionLimitException:
        raise ValueError(f"{redact(pattern)!r} expands to more than {_MAX_EXPANSIONS:,} names.") from None


def fixed_folder(pattern: str) -> str:
    """The folders before the first wildcard."""
    fixed = _WILDCARD.split(pattern, maxsplit=1)[0]
    return fixed[: fixed.rfind("/") + 1]


def has_wildcard(pattern: str) -> bool:
    return bool(_WILDCARD.search(pattern))


def compression_of(url: str) -> str | None:
    return _COMPRESSION_BY_SUFFIX.get(name_of(url).rpartition(".")[2].lower())


def name_of(url: str) -> str:
    """Without an HTTP query, or the archive that holds the file."""
    if "://" not in url:
        return url
    link = next(link for link in url.split("::") if "://" in link)
    return link.partition("?")[0] if link.startswith("http") else link


def data_among(paths: Iterable[str], pattern: str) -> list[str]:
    """Less hidden files and markers, unless `pattern` names them. All are below one folder."""
    return [path for path in paths if _MARKER.search(pattern) or not _MARKER.search(path)]


def shards_among(matches: list[Match], pattern: str, source: str | None) -> list[Match]:
    """Less documents. Where some files have a suffix of `source`'s, also less what is plainly another kind.

    An unknown suffix proves nothing, as in `part-00000`. Text can have any suffix, and a table may be a .txt.
    """
    if not _DOCUMENT.search(name_of(pattern)):
        matches = [match for match in matches if not _DOCUMENT.search(name_of(match.url))]
    if len(matches) < 2 or source not in _SUFFIXES_BY_SOURCE:
        return matches
    own = set(_SUFFIXES_BY_SOURCE[source].split())
    suffixes = [_suffix(match.url) for match in matches]
    others = _SIDE_SUFFIXES.copy()
    if source != "from_text" and own.intersection(suffixes):
        is_table = source in ("from_csv", "from_jsonl")
        others |= (_TEXT_SUFFIXES | _BINARY_SUFFIXES | (set() if is_table else {"txt"})) - own
    kept = [match for match, suffix in zip(matches, suffixes, strict=True) if suffix not in others] or matches
    if any(not name_of(match.url).endswith(".json") for match in kept):
        kept = [match for match in kept if not _SUMMARY.search(name_of(match.url))]
    return kept


def redact(url: str) -> str:
    """`url` without a password, or the parameters that sign it. It is the same for a fresh signature."""
    if "://" not in url or not ("?" in url or "@" in url):
        return url
    links = []
    for link in url.split("::"):
        link = _PASSWORD.sub(r"\1@", link, count=1)
        if link.startswith("http"):
            base, _, query = link.partition("?")
            kept = "&".join(pair for pair in query.split("&") if not _SIGNING.search(pair.partition("=")[0]))
            link = f"{base}?{kept}" if kept else base
        links.append(link)
    return "::".join(links)


def redact_text(text: str) -> str:
    """A library's message, which may quote URLs."""
    return re.sub(r"\w+://[^\s'\"]+", lambda found: redact(found[0]), text)


def _suffix(url: str) -> str:
    """The last one that is not a compression's."""
    *rest, last = name_of(url).rpartition("/")[2].lower().split(".")
    if rest and last in _COMPRESSION_BY_SUFFIX and last != "tgz":
        last = rest.pop()
    return last if rest else ""
