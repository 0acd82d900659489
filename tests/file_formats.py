"""Texts as a file of each record format."""

import io
import struct
import tarfile

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq


def frame(payload):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def tar(texts):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for number, text in enumerate(texts):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def parquet(texts, group_rows=None):
    table, buffer = pa.table({"text": pa.array(texts, pa.string())}), io.BytesIO()
    pq.write_table(table, buffer, row_group_size=group_rows or len(texts) // 16 or 1, compression="none")
    return buffer.getvalue()


def lines(template, head=""):
    return lambda texts: (head + "".join(template % text for text in texts)).encode()


# How to write texts, and how to find one in an element.
FORMATS = {
    "text": (lines("%s\n"), str),
    "csv": (lines('1,"%s"\n', "n,text\n"), lambda row: row["text"]),
    "jsonl": (lines('{"text": "%s"}\n'), lambda row: row["text"]),
    "parquet": (parquet, lambda row: row["text"]),
    "tfrecord": (lambda texts: b"".join(frame(text.encode()) for text in texts), bytes.decode),
    "tar": (tar, lambda sample: sample["txt"].decode()),
}
