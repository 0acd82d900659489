"""Which of a module's plain globals are flags of its setting up, and which are settings."""

import pytest

from distinput.runtime.guards import Guards

FLAGS = {
    "tested and set": """
def get():
    global flag, model
    if not flag:
        model, flag = load(size), True
""",
    "early return": """
def get(path):
    global flag, model, size
    if flag == path:
        return model
    model, flag, size = load(path), path, 3
""",
    "helpers": """
def is_ready(): return flag
def fill(): model["a"] = load()
def load_all():
    global flag
    fill()
    flag = True
def get():
    if not is_ready(): load_all()
""",
    "names loaded": """
def get(name):
    if name not in flag:
        model[name] = load(name)
        flag.add(name)
""",
    "class": """
class Holder:
    @classmethod
    def get(cls):
        if not cls.flag:
            cls.model, cls.flag = load(), True
""",
    "tested elsewhere": """
def load(path):
    global flag, model, size
    model, size = open(path), len(path)
    flag = True
""",
    "no object": """
def register():
    global flag
    if not flag:
        codecs.register(search)
        flag = True
""",
}
SETTINGS = {
    "setter": """
def enable():
    global flag
    if not flag:
        log.info("on")
        flag = True
def augment(x): return flip(x) if flag else x
""",
    "set beside an object": """
def configure(options):
    global flag, model
    if options.augment:
        flag = True
    model = load()
def main():
    configure(parse())
    if flag: print("on")
""",
    "only tested": """
def get():
    global model
    if flag and model is None:
        model = load()
""",
    "plain table": """
def get():
    global flag, size
    if not flag:
        size = count()
        flag = True
""",
    "instance": """
class Reader:
    def get(self):
        if not self.flag:
            self.model = load()
            self.flag = True
""",
}


@pytest.mark.parametrize("name", FLAGS | SETTINGS)
def test_flags_are_withheld_and_settings_are_not(name):
    withheld = Guards((FLAGS | SETTINGS)[name]).to_withhold({"flag", "size"}, {"model"})
    assert withheld == ({"flag"} if name in FLAGS else set())
