"""A member that is fitted to the logarithm of a skewed target. Its outputs are on the target's own scale."""

from dataclasses import replace

import torch
from torch import Tensor

from regraft.tasks.tables.ensemble.inputs import MemberInputs, Tensors
from regraft.tasks.tables.ensemble.member import CrossValidation, Member

KEY = "log_scale"  # The tensor that such a member has beside its own.
OFFSET = 0.1  # A share of the median positive value. It is added to the target, which may be zero.
HEADROOM = 2.0  # A prediction is at most so many times the largest value in training.


def fit_on_logs(member_type: type[Member], inputs: MemberInputs, cv: CrossValidation, zero: float) -> Tensors:
    """As `member_type.fit`. `zero` is the standardised label of a target of 0."""
    values, known = (cv.labels.double() - zero).clamp(min=0), cv.weights > 0
    positive = values[known][values[known] > 1e-6]
    offset = OFFSET * float(positive.median() if len(positive) else 1)
    logs = (values + offset).log()
    mean, deviation = float(logs[known].mean()), float(logs[known].std(correction=0)) or 1.0
    if not (tensors := member_type.fit(inputs, replace(cv, labels=((logs - mean) / deviation).float()))):
        return {}
    member, ceiling = member_type(tensors), HEADROOM * float(logs[known].max().exp())
    fitted = cv.out_of_fold(lambda fold, rows: member.outputs(fold, inputs.take(rows.numpy())))
    # The exponential of a mean logarithm is below the mean. One factor makes up for that.
    medians, weights = (fitted.double() * deviation + mean).exp().clamp(max=ceiling)[:, 0], cv.weights.double()
    mean += float((weights @ (values[:, 0] + offset) / (weights @ medians)).log())
    return tensors | {KEY: torch.tensor([mean, deviation, ceiling, zero - offset])}


def on_target_scale(member: Member, fold: int, inputs: MemberInputs) -> Tensor:
    outputs = member.outputs(fold, inputs)
    if KEY not in member.tensors:
        return outputs
    mean, deviation, ceiling, shift = member.tensors[KEY].tolist()
    return torch.exp(outputs * deviation + mean).clamp(max=ceiling).add(shift)
