"""The recipes of docs/pytorch.md, as written there, on two ranks."""

import sys
from pathlib import Path

import pytest
from test_docs import python_blocks

pytest.importorskip("torch")
import torch
from launching import flat, job, joined
from ray import cloudpickle

cloudpickle.register_pickle_by_value(sys.modules[__name__])

PAGE = Path(__file__).parents[2] / "docs" / "pytorch.md"
EXAMPLES = 37  # Five steps of 2 x 4, so accumulating two leaves one over at the end.


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return EXAMPLES

    def __getitem__(self, key):
        return {"x": torch.tensor([key / EXAMPLES, torch.rand(()).item()]), "key": key}


class Network(torch.nn.Module):
    """Notes the keys that it is given."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = torch.nn.Linear(2, 1), []

    def forward(self, x, key):
        self.seen.append(key.tolist())
        return {"loss": (self.layer(x)[:, 0] - key % 3).square().mean()}

    def outcome(self):
        return self.seen, torch.nn.utils.parameters_to_vector(self.parameters()).tolist()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with job(2, tmp_path_factory.mktemp("group")) as run:
        yield run


def recipe(name):
    [block] = [block for block in python_blocks(PAGE) if f"def {name}(" in block]
    exec(block, namespace := {"__name__": "recipe"})
    return namespace[name]


def check(outcomes, steps_before_resume):
    """`outcomes` has, for each rank, that of two unbroken epochs and that of a resumed run."""
    unbroken, resumed = zip(*outcomes, strict=True)
    steps = joined([seen for seen, _ in unbroken])
    assert len(steps) == 10 and steps[:5] != steps[5:]
    assert sorted(flat(steps[:5])) == sorted(flat(steps[5:])) == list(range(EXAMPLES))
    assert joined([seen for seen, _ in resumed]) == steps[steps_before_resume:]
    for _, weights in (*unbroken, *resumed):
        assert weights == pytest.approx(unbroken[0][1], abs=1e-7) != Network().outcome()[1]


def test_lightning(run, tmp_path):
    def train(_):
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.network = Network()

            def training_step(self, batch):
                return self.network(**batch)["loss"]

            def configure_optimizers(self):
                assert self.trainer.estimated_stepping_batches == 6
                optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
                schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=6)
                return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def fit(checkpoint):
            saver = lightning.pytorch.callbacks.ModelCheckpoint(
                tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1
            )
            trainer = lightning.Trainer(
                **{"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False},
                **{"max_epochs": 2, "accumulate_grad_batches": 2, "enable_progress_bar": False},
                callbacks=[] if checkpoint else [saver],
                enable_checkpointing=not checkpoint,
            )
            recipe("fit")(trainer, module := Module(), Rows(), 4, 0, checkpoint)
            assert trainer.global_step == 6 and trainer.optimizers[0].param_groups[0]["lr"] == 0
            return module.network.outcome()

        return fit(None), fit(tmp_path / "step=1.ckpt"), fit(tmp_path / "step=3.ckpt")

    outcomes = run(train)
    check([(unbroken, mid_epoch) for unbroken, mid_epoch, _ in outcomes], 2)
    check([(unbroken, at_the_end) for unbroken, _, at_the_end in outcomes], 5)


def test_accelerate(run, tmp_path):
    def train(_):
        import accelerate

        def fit(checkpoint):
            accelerator = accelerate.Accelerator(
                cpu=True,
                gradient_accumulation_steps=2,
                project_config=accelerate.utils.ProjectConfiguration(
                    tmp_path / str(bool(checkpoint)), automatic_checkpoint_naming=True
                ),
            )
            optimizer = torch.optim.SGD((network := Network()).parameters(), 0.1, momentum=0.5)
            updates = []
            optimizer.register_step_post_hook(lambda *_: updates.append(len(network.seen)))
            recipe("train")(accelerator, network, optimizer, Rows(), 4, 0, 2, 1, checkpoint)
            assert checkpoint or updates == [2, 4, 5, 7, 9, 10]
            assert optimizer.param_groups[0]["lr"] == 0
            return network.outcome()

        return fit(None), fit(tmp_path / "False" / "checkpoints" / "checkpoint_0")

    check(run(train), 2)


def test_the_transformers_trainer(run, tmp_path):
    def train(_):
        import transformers

        def fit(checkpoint):
            arguments = transformers.TrainingArguments(
                tmp_path / str(bool(checkpoint)),
                **{"use_cpu": True, "num_train_epochs": 2, "learning_rate": 0.1, "disable_tqdm": True},
                **{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "save_steps": 1},
                dataloader_pin_memory=False,
            )
            trainer = recipe("make_trainer")(
                model=(network := Network()), args=arguments, train_dataset=Rows()
            )
            trainer.train(checkpoint and str(checkpoint))
            assert trainer.state.global_step == trainer.state.max_steps == 6
            assert trainer.lr_scheduler.get_last_lr()[0] == 0
            return network.outcome()

        return fit(None), fit(tmp_path / "False" / "checkpoint-4")

    check(run(train), 7)
