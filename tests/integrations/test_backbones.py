"""A trainer with a head of its own calls a fitted model's backbone, and never the model."""

import copy
import pickle

import models
import peft
import pytest
import torch
from integrations.jobs import language_model
from torch.utils.checkpoint import checkpoint
from twins import both, step_of, twins

import tightfit

IDS = models.tokens(2, 16, 0)


def with_own_head(model, seed=0):
    hidden = model.base_model(input_ids=IDS, use_cache=False).last_hidden_state
    return (hidden @ model.lm_head.weight.T).logsumexp(-1).mean()


def under_checkpoint(model, seed):
    return checkpoint(with_own_head, model, use_reentrant=False)


def test_a_call_of_the_backbone_is_a_step_of_the_model():
    model, twin = twins(language_model(attention_dropout=0.1), "min", outputs=["hidden_states"])
    for loss in (with_own_head, under_checkpoint):
        both(model, twin, step_of(loss))
    with torch.no_grad():
        assert torch.equal(with_own_head(model.eval()), with_own_head(twin.eval()))
    stats = tightfit.stats_of(model)
    assert stats.steps == 2 and not stats.eager_regions


def test_a_backbone_that_the_model_checkpoints_is_not_a_second_step():
    def own_forward(model):
        def forward():
            # The print keeps Dynamo from capturing the checkpoint, so backward calls the backbone.
            return checkpoint(lambda: print(end="") or with_own_head(model), use_reentrant=False)

        model.forward = forward

    model, twin = twins(language_model(), "1GiB")
    with_own_head(model).backward()
    for each in (model, twin):
        own_forward(each)
    both(model, twin, step_of(lambda each, seed: each()))
    assert tightfit.stats_of(model).steps == 2


def test_the_budget_holds_in_copies_and_under_peft_until_it_is_released():
    model = tightfit.fit(language_model(), "1KiB")
    wrapped = tightfit.fit(peft.get_peft_model(language_model(), peft.LoraConfig(r=2)), "1KiB")
    unpickled = pickle.loads(pickle.dumps(model))
    tightfit.release(model)
    with_own_head(model).backward()
    for each in (unpickled, wrapped.get_base_model()):
        with pytest.raises(tightfit.BudgetError):
            with_own_head(each)
    with_own_head(copy.deepcopy(wrapped.get_base_model())).backward()
