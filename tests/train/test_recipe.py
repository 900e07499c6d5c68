import pytest

from hsr_runtime import InputError
from hsr_train.recipe import load_recipe
from hsr_train.training.schedule import RateSchedule


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.toml").write_text(text, encoding)
    return str(tmp_path / "mine.toml")


def rates(model, epochs):
    recipe = load_recipe("paper", model)
    schedule = RateSchedule(recipe.schedule, steps_per_epoch=10)
    return [recipe.optimiser.rate * schedule.rate_factor(10 * epoch, 0) for epoch in epochs]


def test_the_papers_schedules():
    assert rates("scsfinet", [0, 119, 120, 399]) == pytest.approx([1e-4, 1e-4, 1e-5, 1e-7])
    assert rates("pudpn", [0, 1, 2, 31, 32]) == pytest.approx([1e-5, 1e-5, 1e-4, 1e-4, 1e-5])


def test_a_file_changes_only_what_it_names(tmp_path):
    text = 'extends = "paper"\r\n[network]\r\ns2af = false\r\n[schedule]\r\nsteps = 7\r\n'
    recipe = load_recipe(written(tmp_path, text, "utf-8-sig"), "pudpn")
    assert (recipe.network["s2af"], recipe.network["channels"]) == (False, 256)
    assert (recipe.schedule.steps, recipe.schedule.epochs, recipe.loss.gtv) == (7, 0, 1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[optimiser]\nrat = 1", "unknown field `rat` - at `optimiser`"),
        ("[network]\nheads = 2", "unknown key network.heads"),
        ('[network]\nblocks = "two"', "Expected `int`, got `str` - at `network.blocks`"),
        ("[optimizer]\nrate = 1", "unknown field `optimizer`"),
        ("loss = 3", "Expected `object`, got `int` - at `loss`"),
        ('[patches]\nsize = "big"', "Expected `int`, got `str` - at `patches.size`"),
        ("[patches]\nbatch = true", "Expected `int`, got `bool` - at `patches.batch`"),
        ("[patches]\nbatch = 0", ">= 1 - at `patches.batch`"),
        ("[optimiser]\nrate = nan", ">= 0.0 - at `optimiser.rate`"),
        ("[optimiser]\nbetas = [0.9]", "length 2.* at `optimiser.betas`"),
        ('[optimiser]\nkind = "sgd"', r"adam\|soap.* at `optimiser.kind`"),
        ("[network]\nequivariant = true", "needs s2af = false"),
        ("[network]\nchannels = 0", "must be positive"),
        ("[patches\n", "line 2"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_recipe(written(tmp_path, f'extends = "small"\n{text}'), "pudpn")


def test_an_unknown_recipe_lists_the_known():
    with pytest.raises(InputError, match="finetune, paper, small"):
        load_recipe("big", "scsfinet")
