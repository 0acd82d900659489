"""The checkpoint format, and what is said of a checkpoint that does not fit."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from block_sizes import odd_blocks
from pipelines import jitter, plain, read_numbers, write_files
from simulation import Simulation
from support import leads_of_interrupting_saves, read_through_ctrl_c

import distinput as di

D = di.Dataset


def saved(dataset, steps=1):
    iterator = iter(dataset)
    for _ in range(steps):
        next(iterator)
    return iterator.state_dict()


def rest(dataset, state):
    iterator = iter(dataset)
    iterator.load_state_dict(state)
    return list(iterator)


def sample_pipeline(folder):
    lines = read_numbers(write_files(folder, [5, 0, 4])).shuffle(4)
    mixed = D.sample_from_datasets([lines, D.range(100, 106).shuffle(seed=3)], [2, 1])
    return mixed.random_map(jitter).repeat(2).batch(4)


# Users hold checkpoints like these: never regenerate them.
VERSION_1 = {
    "version": 1,
    "state": (
        '{"epoch":1,"seeds":[3326605366410912,2193666087094828,2875370680245132],"pipeline":[{"source":"f'
        'rom_text","count":3,"digest":"36939099ed4e9955","files":[["000.txt",10],["001.txt",0],["002.txt"'
        ',20]],"settings":{"encoding":"utf-8"}},"map(int)","shuffle(4)","range(100, 106)","shuffle(None, '
        'seed=3)","sample_from_datasets(weights=[2.0, 1.0])","random_map(jitter)","repeat(2)","batch(4)"]'
        ',"layout":null,"lanes":[[[[[0,[6,[[[[[1,[0,0]],4],4],0],[[[null,0],0],2]]]],2],0],2]],"step":3,"'
        'check":1312688266}'
    ),
}
VERSION_2 = {
    "version": 2,
    "state": (
        '{"epoch":1,"seeds":[3326605366410912,2193666087094828,2875370680245132],"pipeline":[{"source":"f'
        'rom_text","count":3,"digest":"36939099ed4e9955","files":[["000.txt",10],["001.txt",0],["002.txt"'
        ',20]],"settings":{"encoding":"utf-8"}},"map(int)","shuffle(4)","range(100, 106)","shuffle(None, '
        'seed=3)","sample_from_datasets(weights=[2.0, 1.0])","random_map(jitter)","repeat(2)","batch(4)"]'
        ',"layout":null,"lanes":[[[[[0,[6,[[[[[1,[0,0]],4],4],0],[[[null,0],0],2]]]],2],0],2]],"check":13'
        '12688263,"step":3,"low":3}'
    ),
}
VERSION_3 = {
    "version": 3,
    "state": (
        '{"epoch":1,"step":3,"seeds":[3326605366410912,2193666087094828,2875370680245132],"global_seed":0'
        ',"old_order":true,"layout":null,"shards":[[[[[0,[6,[[[[[1,[0,0]],4],4],0],[[[null,0],0],2]]]],2]'
        ',0],2]],"earlier":{},"pipeline":[{"source":"from_text","count":3,"digest":"36939099ed4e9955","fi'
        'les":[["000.txt",10],["001.txt",0],["002.txt",20]],"settings":{"encoding":"utf-8"}},"map(int)","'
        'shuffle(4)","range(100, 106)","shuffle(None, seed=3)","sample_from_datasets(weights=[2.0, 1.0])"'
        ',"random_map(jitter)","repeat(2)","batch(4)"],"check":1196553082}'
    ),
}
REST = [
    [34, 16019, 16027, 10],
    [26, 832, 1, 16],
    [16021, 16001, 826, 16013],
    [39, 16027, 802, 811],
    [817, 846],
]


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_2, VERSION_3], ids=["1", "2", "3"])
def test_a_stored_checkpoint_opens_and_is_saved_in_the_present_format(tmp_path, stored):
    iterator = iter(sample_pipeline(tmp_path))
    iterator.load_state_dict(stored)
    assert iterator.state_dict() == VERSION_3
    assert [batch.tolist() for batch in iterator] == REST


def test_version_1_opens_from_a_distributed_checkpoint(tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    iterator = iter(sample_pipeline(tmp_path / "data"))
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"input": VERSION_1}, checkpoint_id=tmp_path / "saved")
        dcp.load({"input": iterator}, checkpoint_id=tmp_path / "saved")
    assert [batch.tolist() for batch in iterator] == REST


def test_the_old_order_lasts_as_long_as_the_epoch_that_it_began(tmp_path):
    def is_old(stored, steps):
        iterator = iter(sample_pipeline(tmp_path))
        iterator.load_state_dict(stored)
        list(islice(iterator, steps))
        return json.loads(iterator.state_dict()["state"])["old_order"]

    unbegun = edited('"step":3,"check":1312688266', '"step":0,"check":1312688263')
    assert [is_old(VERSION_2, 2), is_old(VERSION_2, 9), is_old(unbegun, 2)] == [True, False, False]


def test_a_signal_handler_may_save_at_any_moment():
    iterator = iter(D.range(3000).batch(2))
    assert leads_of_interrupting_saves(iterator) == {0}


@pytest.mark.parametrize("step", [7, 1234])
def test_any_changed_digit_is_noticed(step):
    state = saved(D.range(2000), step)
    text = state["state"]
    changes = [
        text[:at] + digit + text[at + 1 :]
        for at, was in enumerate(text)
        if was.isdigit()
        for digit in ["", *"0123456789", was + "0"]
        if digit != was
    ]
    assert changes
    for changed in [state | {"version": 1}, *(state | {"state": each} for each in changes)]:
        with pytest.raises(di.CheckpointError, match="damaged"):
            rest(D.range(2000), changed)


def edited(old, new):
    assert old in VERSION_1["state"]
    return VERSION_1 | {"state": VERSION_1["state"].replace(old, new)}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "not a distinput checkpoint"),
        (json.dumps(VERSION_1), "not a distinput checkpoint"),
        ({"model": {}}, "not a distinput checkpoint"),
        (VERSION_2 | {"version": 4}, "version 4, and this distinput reads versions 1 to 3"),
        (VERSION_2 | {"version": 3}, "damaged"),
        (VERSION_3 | {"version": 2}, "damaged"),
        (VERSION_2 | {"version": 0}, "version 0"),
        (VERSION_1 | {"version": 2}, "damaged"),
        ({"version": 1}, "damaged"),
        (VERSION_1 | {"state": 7}, "damaged"),
        (VERSION_1 | {"state": "[]"}, "damaged"),
        (VERSION_1 | {"state": VERSION_1["state"][:-20]}, "damaged"),
        (edited('"step":3', '"step":4'), "checksum"),
        (edited('"epoch":1', '"epoch":2'), "checksum"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, state, message):
    with pytest.raises(di.CheckpointError, match=message):
        rest(sample_pipeline(tmp_path), state)


shuffled = D.range(9).shuffle()


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        (D.range(9), D.range(8), r"range\(0, 9\) where this one has range\(0, 8\)"),
        (D.range(9).batch(2), D.range(9).batch(3), r"batch\(2\) where this one has batch\(3\)"),
        (D.range(9), D.range(9).map(abs), r"nothing where this one has map\(abs\)"),
        (D.range(9).shuffle(4, 1), D.range(9).shuffle(4, 2), "seed=1.*seed=2"),
        (di.auto_shard(D.range(9), 2, 0), di.auto_shard(D.range(9), 2, 1), r"shard\(2, 0\).*shard\(2, 1\)"),
        (D.zip(shuffled, shuffled), D.zip(shuffled, D.range(9).shuffle()), "1 drawn seeds.*draws 2"),
    ],
)
def test_another_pipeline_is_refused(then, now, message):
    with pytest.raises(di.CheckpointError, match=message):
        rest(now, saved(then))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "03").write_text("longer\n"), "03 was 2 bytes, and is now 7"),
        (lambda folder: (folder / "03").rename(folder / "03b"), "file 03 where it now has 03b"),
        (lambda folder: (folder / "03").unlink(), "had 40 files, and now has 39"),
        (lambda folder: (folder / "39").write_text(""), "after the first 32"),
    ],
)
def test_other_files_are_refused(tmp_path, change, message):
    for number in range(40):
        (tmp_path / f"{number:02}").write_text("a\n")
    state = saved(D.from_text(tmp_path))
    with pytest.raises(di.CheckpointError, match=r"settings.*utf-8.*cp1252"):
        rest(D.from_text(tmp_path, encoding="cp1252"), state)
    change(tmp_path)
    with pytest.raises(di.CheckpointError, match=message):
        rest(D.from_text(tmp_path), state)


def test_data_may_move_and_tuning_may_change(tmp_path):
    write_files(tmp_path / "old", [2, 2])
    state = saved(D.from_text(tmp_path / "old").map(int).ignore_errors(1))
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert rest(D.from_text(tmp_path / "new").map(int, 2).ignore_errors(9).prefetch(), state) == [
        1,
        1000,
        1001,
    ]


def test_one_process_and_workers_read_each_others_checkpoints(tmp_path):
    lines = read_numbers(write_files(tmp_path, [6, 6])).batch(4)
    resumed = Simulation(lines, 2, 2).values(saved(lines))
    assert [value.tolist() for value in resumed] == [[4, 5], [1000, 1001], [1002, 1003], [1004, 1005]]
    assert plain(rest(lines, next(Simulation(lines, 2, 2).steps()).state)) == plain(list(lines)[1:])
    by_files = lines.with_options(auto_shard_policy="FILE")
    with pytest.raises(di.CheckpointError, match="sharded over workers"):
        rest(by_files, next(Simulation(by_files, 2, 2).steps()).state)


def test_an_interrupted_iterator_goes_on_where_it_was():
    interrupts = [KeyboardInterrupt()]

    def interrupt(x):
        if x == 20 and interrupts:
            raise interrupts.pop()
        return x

    iterator, found = iter(D.range(50).map(interrupt).filter(lambda x: True)), []
    with pytest.raises(KeyboardInterrupt):
        found.extend(iterator)
    assert found + list(iterator) == list(range(50))


@pytest.mark.parametrize("seed", range(20))
def test_ctrl_c_at_any_moment_loses_nothing(seed):
    with odd_blocks(seed):
        values, interrupts = read_through_ctrl_c(iter(D.range(300).map(abs)), seed)
    assert values == list(range(300))
    assert interrupts > 10


@pytest.mark.parametrize("seed", range(10))
def test_ctrl_c_at_any_moment_gives_the_global_generators_back(seed):
    noisy, before = D.range(200).map(lambda _: random.random()).with_options(seed=0), random.getstate()
    with odd_blocks(seed):
        values, _ = read_through_ctrl_c(iter(noisy), seed)
    assert random.getstate() == before
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(list, D(noisy.plan)).result() == values
