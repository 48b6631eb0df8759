# mypy: allow-untyped-calls, disable-error-code="import-untyped"
"""A Trainer's evaluation on several ranks: one process's batches, each scored on one rank."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from ray_syncval._base.code import collectives_among, is_users, read
from ray_syncval._base.errors import LimitError, SetupError
from ray_syncval._base.libraries import replaced
from ray_syncval._base.warn import process_warnings, warn
from ray_syncval._data.share import DataOptions, warn_of_drop_last
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._ray.context import current_context
from ray_syncval._ray.worker.frameworks import random_states, set_random_states
from ray_syncval._ray.worker.transformers import ray_batches_in
from ray_syncval._tensors.batches import count_rows, rough_bytes, to_device, to_host
from ray_syncval._validation.hooks import NEEDLESS, Hooks
from ray_syncval._validation.kept import Kept, attribute_of, name_of, named, run_all
from ray_syncval._validation.model import Model, preserved_randomness
from ray_syncval._validation.run import run_steps
from ray_syncval.transformers._steps import IGNORED, Loss, mean_of, one_process, watched, weighed

# What these gather goes into the trainer's attributes. Other code may put it anywhere.
_IN_SIGHT = {"transformers", "trl"}
_LATER = ("evaluation_loop", "evaluate", "predict", "log", "on_evaluate", "on_log")
_HIDDEN = "Its steps gather values, and may keep them elsewhere than in the trainer's lists."


class _Scored(NamedTuple):
    order: Any
    rows: int
    loss: Loss | None
    kept: dict[str, Any]  # What `compute_metrics` gets, by the names of `EvalPrediction`.


class _NotedBatches(BatchSampler):
    """Keeps the indices of the batches that one process would read."""

    def __init__(self, given: BatchSampler) -> None:
        super().__init__(given.sampler, given.batch_size, given.drop_last)
        self.read: list[list[int]] = []

    def __iter__(self) -> Iterator[list[int]]:
        for indices in super().__iter__():
            self.read.append(list(indices))
            yield indices


class Evaluation:
    def __init__(
        self, trainer: Any, hooks: Hooks, loader: Any, loss_only: bool, ignore_keys: Any
    ) -> None:
        self._trainer = trainer
        self._hooks = hooks
        self._loader = loader
        self._options = loss_only, ignore_keys
        self._model = trainer._wrap_model(trainer.model, training=False)
        self._is_sharded = Model(trainer.model_wrapped).sharded
        self._context = current_context()
        self._exchange = self._context.exchange("evaluate")
        self._kept = Kept(hooks)
        self._scored: list[_Scored] = []
        self._all: list[_Scored] = []  # Of all ranks, once they have shared them.
        self._seen: set[int] = set()
        self._held = 0
        self._gathers: set[str] = set()
        self._draws = False
        self._padding: list[Any] = []

    def run(self) -> None:
        """Every rank must make the call. After an error, the Trainer's own loop can still run."""
        try:
            dealer = getattr(self._loader, "batch_sampler", None)
            is_dealt = isinstance(dealer, BatchSamplerShard) and not dealer.split_batches
            if is_dealt and type(dealer.batch_sampler) is BatchSampler:  # type: ignore[union-attr]
                self._score_dealt(dealer)
            else:
                self._score_other()
        except BaseException:
            self._kept.restore()
            raise

    def _score_dealt(self, dealer: Any) -> None:
        """Accelerate deals batches in turn, and pads or drops the last round, which is made good.

        The loader is read as the Trainer reads it, so that training gets the same random numbers.
        """
        rank, size, count = self._exchange.rank, self._exchange.size, len(dealer.batch_sampler)
        self._batches = _NotedBatches(dealer.batch_sampler)
        with replaced(dealer, batch_sampler=self._batches), preserved_randomness(self._batches):
            rest = iter(self._loader)
            # Its start may be a collective, which has no place in a step.
            self._dealt = chain([*islice(rest, 1)], rest)
            self._states = random_states()
            try:
                self._score_numbers(range(rank, count, size), count)
            except BaseException:
                self._loader.end()
                raise
            set_random_states(self._states)
            self._padding += self._dealt
            states = random_states()
        is_hidden, links = self._share_results(may_repeat=not self._is_sharded)
        set_random_states(states)
        if links:
            self._start_anew(lambda: self._score_numbers(range(count), None))
        elif is_hidden:
            # Values went where they cannot be merged, so each rank scores the others' too.
            with process_warnings.muted():
                self._score_numbers(range(count), None)
            # The ranks met the batches in different orders, and this one has ended on the last.
            self._merge(is_last=rank == count % size)
        else:
            self._merge(is_last=rank == (count - 1) % size)
        for batch in self._padding if self._draws and not (is_hidden or self._is_sharded) else ():
            self._step(None, None, batch)  # It would have drawn random numbers too.
        if self._batches.drop_last and rank == 0:
            rows = len(self._loader.dataset)
            if (dropped := rows - sum(map(len, self._batches.read))) > 0:
                warn_of_drop_last(dropped, rows)

    def _score_numbers(self, numbers: Iterable[int], total: int | None) -> None:
        """The pass gets only numbers, since a batch may repeat rows on purpose, as GRPO's do."""
        tickets = [torch.tensor([[number, self._exchange.rank]]) for number in numbers]
        options = DataOptions(presharded=True, expected_rows=total)
        self._pass(tickets, options, lambda at, ticket: self._score(int(ticket[0, 0]), at is None))

    def _score(self, number: int, is_replay: bool) -> None:
        if number in self._seen and not self._is_sharded:
            return
        self._seen.add(number)
        dealt = [] if is_replay else [*islice(self._dealt, 1)]
        indices, loader = self._batches.read[number], self._loader
        is_whole = dealt and len(indices) == self._batches.batch_size
        if is_whole:
            self._step((0, number), len(indices), dealt.pop())
        if not is_replay:
            self._states = random_states()
        if not is_whole:
            self._padding += dealt
            (batch,) = DataLoader(
                loader.dataset, batch_sampler=[indices], collate_fn=loader.collate_fn
            )
            batch = to_device(batch, self._trainer.args.device)
            self._step(None if is_replay else (0, number), len(indices), batch)

    def _score_other(self) -> None:
        def step(position: BatchPosition | None, batch: Any) -> None:
            self._step(position and position.order, count_rows(batch), batch)

        shard = ray_batches_in(self._loader)
        options = DataOptions(presharded=False if shard is None else None)
        self._pass(self._loader if shard is None else shard, options, step)
        _, links = self._share_results(may_repeat=False)
        if links and shard is None:
            self._start_anew(lambda: self._pass(self._loader, options, step, run_all))
        else:
            self._merge(is_last=any(each.order == self._all[-1].order for each in self._scored))
            self._warn(f"each rank's steps update {links} from its own batches" if links else "")
        iter(DataLoader([]))  # type: ignore[arg-type]  # Draws a seed, as the loader would have.

    def _start_anew(self, score_all: Callable[[], None]) -> None:
        """The steps build on each other, so each rank scores every batch, in order."""
        self._kept.restore()
        self._scored, self._seen, self._held = [], set(), 0
        with process_warnings.muted():
            score_all()
        self._all = self._exchange.from_root(lambda: self._scored)
        self._kept.merged |= self._kept.apart

    def _merge(self, *, is_last: bool) -> None:
        self._kept.merge(self._exchange, self._trainer.args.device, is_last=is_last)

    def _pass(self, data: Any, options: DataOptions, step: Any, run: Any = run_steps) -> None:
        model = self._trainer.model_wrapped
        if call := run(self._exchange, self._context.sources, model, data, options, step):
            raise SetupError(f"The steps exchange values between batches, through {call}.")

    def _step(self, order: Any, rows: int | None, batch: Any) -> None:
        """Nothing is kept of a batch without an `order`."""
        trainer, args = self._trainer, self._trainer.args
        loss_only, ignore_keys = self._options
        before = None if self._scored else random_states()
        replay = Kept(self._hooks) if order is None else None
        with one_process(trainer) as gathers:
            (mean, logits, labels), loss = watched(
                trainer.prediction_step, self._model, batch, loss_only, ignore_keys=ignore_keys
            )
            if logits is not None and trainer.preprocess_logits_for_metrics is not None:
                logits = trainer.preprocess_logits_for_metrics(logits, labels)
        self._gathers |= gathers
        self._draws |= before is not None and before != random_states()
        if replay:
            replay.restore(attributes=bool(self._scored or self._all))  # An idle rank keeps them.
            return
        self._kept.note_batch(order)
        rows = rows or args.eval_batch_size
        kept = {"predictions": logits, "label_ids": labels}
        if "loss" in args.include_for_metrics and mean is not None:
            kept["losses"] = mean.repeat(rows)
        if "inputs" in args.include_for_metrics:
            main = getattr(trainer.model, "main_input_name", "input_ids")
            kept["inputs"] = dict(batch) if args.batch_eval_metrics else batch[main]
        self._held += rough_bytes(kept) * self._exchange.size
        if args.batch_eval_metrics and self._held > self._exchange.limits.max_exchange_bytes:
            raise LimitError("The predictions for batch_eval_metrics exceed max_exchange_bytes.")
        self._scored.append(_Scored(order, rows, loss, to_host(kept)))
        trainer.control = trainer.callback_handler.on_prediction_step(
            args, trainer.state, trainer.control
        )

    def _share_results(self, *, may_repeat: bool) -> tuple[bool, list[str]]:
        """Get all batches. Returns whether values went out of sight, and what links the steps."""
        exchange, kept = self._exchange, self._kept
        sent = exchange.all_gather(lambda: (self._scored, self._gathers, self._draws))
        shares, gathers, draws = zip(*sent, strict=True)
        self._draws, packages = any(draws), set().union(*gathers)
        self._all = sorted(chain(*shares), key=lambda each: each.order)
        kept.compare(exchange, is_idle=not self._scored)
        is_hidden = bool(packages - _IN_SIGHT or (packages and not kept.merged))
        if is_hidden and not may_repeat:
            raise SetupError(_HIDDEN)
        links = {*map(name_of, kept.carried)}
        if (kept.merged or kept.apart) and not is_hidden:
            links = links.union(*exchange.all_gather(self._read_later))
        if links and is_hidden:
            self._warn(f"steps that gather ran twice, as they update {sorted(links)}")
        return is_hidden, sorted(links)

    def _read_later(self) -> set[str]:
        """What each rank has of its own rows only, and the user's code reads afterwards."""
        kept, roots = self._kept, (self._trainer, *self._trainer.callback_handler.callbacks)
        later = read(roots, *_LATER, "compute_metrics", enters=is_users)
        script, last = self._hooks.callers(), read(roots, "on_train_end", enters=is_users)
        both = later.names, script.names | last.names
        joined = set[str]().union(*filter(collectives_among, both))
        # It adds these up itself. What a hook reads without a gather must be whole, though.
        summed = joined if collectives_among(later.names) else joined - later.names
        own = {path for path in kept.sums if attribute_of(path) in summed}
        if unsure := named(own, summed - later.gathered - script.gathered - last.gathered):
            self._warn(f"{min(unsure)} counts one rank's rows, as the code that reads it gathers")
        kept.sums, kept.merged = kept.sums - own, kept.merged - own
        if gathered := named(kept.merged - kept.sums, joined):
            raise SetupError(f"The script gathers {min(gathered)} from the ranks. {NEEDLESS}.")
        codes = [later] if named(kept.sums, later.names) else []
        rows = sum(each.rows for each in self._scored)
        whole = {*map(attribute_of, kept.merged)}
        scaling = self._hooks.scaling(codes, whole, self._loader, rows, counts=True)
        if True in scaling:
            raise SetupError(f"{scaling[True]}.")
        self._warn(scaling.get(False))
        return named(kept.apart, set[str]().union(*both) - summed)

    def _warn(self, doubt: str | None) -> None:
        if doubt and self._exchange.rank == 0:
            warn(f"A logged value may not be one process's: {doubt}.", name="inexact-validation")

    def output(self, predicts: bool) -> tuple[Any, Any]:
        """What one process's loop would return, with no prefixes, and the weighed losses."""
        trainer, batches = self._trainer, [each.kept for each in self._all]
        by_batch = trainer.args.batch_eval_metrics
        arrays: Any = {
            name: self._joined(name)
            for name in batches[0]
            if not by_batch or (predicts and name != "inputs")
        }
        scores: Any = {}
        is_labelled = all(batches[0][name] is not None for name in ("predictions", "label_ids"))
        if trainer.compute_metrics is not None and is_labelled:
            if not by_batch:
                scores = trainer.compute_metrics(EvalPrediction(**arrays))
            for batch in batches if by_batch else ():
                scores = trainer.compute_metrics(
                    EvalPrediction(**to_device(batch, trainer.args.device)),
                    compute_result=batch is batches[-1],
                )
        scores = denumpify_detensorize(scores or {})
        rows = [each.rows for each in self._all]
        losses, _ = weighed(trainer, [each.loss for each in self._all], rows)
        if any(each.loss for each in self._all):
            scores["loss"] = mean_of(losses)
        predictions, labels = arrays.get("predictions"), arrays.get("label_ids")
        return EvalLoopOutput(predictions, labels, scores, sum(rows)), losses

    def _joined(self, name: str) -> Any:
        joined = EvalLoopContainer(self._trainer.args.eval_do_concat_batches, padding_index=IGNORED)
        for each in self._all:
            if each.kept[name] is not None:
                joined.add(each.kept[name])
        return joined.get_arrays()
