"""One training step: augment a batch, attack it, backpropagate the loss and update the weights.

On a CPU the batch is split into micro-batches that run in parallel threads. On a GPU the step is replayed from CUDA
graphs, because launching its hundreds of small kernels one by one would leave the device idle.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hoplite_core.attacks.attempt import expand_to_batch
from hoplite_core.attacks.balls import build_ball
from hoplite_core.defences.base import DefendedClassifier, ForwardOutput
from hoplite_core.models.execution import Classify
from hoplite_core.optim.augmentation import AugmentedBatch
from hoplite_core.optim.config import LP_NORMS, AttackStrength, BatchContext, Hyperparameters
from hoplite_core.threats import Threat
from hoplite_core.training import distributed
from hoplite_core.training.anchor import FeatureAnchor
from hoplite_core.training.attacks import attack_non_lp
from hoplite_core.training.dataloader import TrainingBatch, resize_perturbations
from hoplite_core.training.optimizer import EmaOptimizer
from hoplite_core.training.recipes import get_recipe

_MAX_MICRO_BATCH_COUNT = 4  # more threads only contend for the GIL


class StepOutput(NamedTuple):
    """This worker's part of the batch's mean loss, and the perturbations to store for the next epoch."""

    loss: Tensor
    perturbations: Tensor


class _BackwardOutput(NamedTuple):
    loss: Tensor
    parameter_gradients: Sequence[Tensor]
    input_gradient: Tensor | None  # only for ATTA


class TrainStep:
    """The training step of one model. Call `close` after use.

    Args:
        model: The model to train in place, on its device.
        hyperparameters: The run's hyperparameters.
        seed: The seed of the augmentation and the attacks. Each worker and micro-batch derives its own.
        source_models: The frozen models that ensemble adversarial training attacks.
        teacher: A model whose probabilities replace the labels.
        anchor: The pretrained features to stay close to, with `hyperparameters.anchor_weight`.
    """

    def __init__(
        self,
        model: nn.Module,
        hyperparameters: Hyperparameters,
        seed: int,
        source_models: Sequence[Classify] = (),
        teacher: DefendedClassifier | None = None,
        anchor: FeatureAnchor | None = None,
    ) -> None:
        self.optimizer = EmaOptimizer(model, hyperparameters)
        self._model = model
        self._hyperparameters = hyperparameters
        self._recipe = get_recipe(hyperparameters.recipe)
        self._source_models = source_models
        self._teacher = teacher
        self._anchor = anchor
        self._penalties = model.penalties if isinstance(model, DefendedClassifier) else []
        self._device = self.optimizer.parameters[0].device

        local_batch_size = hyperparameters.batch_size // distributed.get_world_size()
        self._pool = MicroBatchPool(local_batch_size // hyperparameters.min_micro_batch_size, self._device)
        self._generators = _build_generators(seed, self._pool.micro_batch_count, self._device)

        self._logit_adjustment = torch.tensor(hyperparameters.logit_adjustment, device=self._device)
        # Tensors that are updated in place, so that CUDA graphs read the current values.
        self._learning_rate = torch.zeros((), device=self._device)
        self._progress = torch.zeros((), device=self._device)

        self._use_cuda_graphs = hyperparameters.cuda_graphs and self._device.type == "cuda"
        self._update_weights: Callable[[], None] = partial(self.optimizer.step, self._learning_rate)
        if self._use_cuda_graphs:
            self._update_weights = CudaGraphCallable(self._update_weights)
        self._forward_backward_cache: dict[Threat, tuple[AttackStrength, Callable[..., StepOutput]]] = {}

    def run(self, batch: TrainingBatch, strength: AttackStrength, progress: float, lr_scale: float = 1.0) -> StepOutput:
        """Train on `batch` at `progress` in [0, 1], with `lr_scale` times the scheduled learning rate.

        On a GPU this does not synchronize under Lp threats, and the next call overwrites the result.
        """
        self._progress.fill_(progress)
        self._learning_rate.fill_(lr_scale * self._hyperparameters.get_learning_rate(progress))
        output = self._compute_gradients(batch, strength)
        if self._hyperparameters.awp and strength.eps_scale >= 1:
            output = self._compute_awp_gradients(batch._replace(perturbations=output.perturbations), strength)
        self._update_weights()
        return output

    def close(self) -> None:
        """Shut down the thread pool, and free the cached CUDA graphs and the gradients."""
        self._pool.close()
        self._forward_backward_cache.clear()
        self._model.zero_grad()

    @property
    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.optimizer.parameters if parameter.grad is not None]

    def _compute_gradients(self, batch: TrainingBatch, strength: AttackStrength) -> StepOutput:
        """Set each parameter's `grad` to its gradient over the batches of all workers."""
        output = self._get_forward_backward_function(strength)(*batch)
        distributed.all_reduce_sum(self._gradients)
        return output

    def _compute_awp_gradients(self, batch: TrainingBatch, strength: AttackStrength) -> StepOutput:
        """Recompute the gradients with each layer perturbed along its current gradient (AWP, Wu et al. 2020)."""
        layers = [parameter for parameter in self.optimizer.parameters if parameter.ndim > 1]
        weights = [layer.detach() for layer in layers]
        original_weights = [weight.clone() for weight in weights]
        for weight, layer in zip(weights, layers, strict=True):
            assert layer.grad is not None
            weight.add_(layer.grad * (self._hyperparameters.awp * weight.norm() / (layer.grad.norm() + 1e-20)))
        output = self._compute_gradients(batch, strength)
        torch._foreach_copy_(weights, original_weights)
        return output

    def _get_forward_backward_function(self, strength: AttackStrength) -> Callable[..., StepOutput]:
        """Return `_run_forward_backward_pass` bound to `strength`. Only each threat's latest CUDA graph is cached."""
        cached = self._forward_backward_cache.get(strength.threat)
        if cached and cached[0] == strength:
            return cached[1]
        forward_backward: Callable[..., StepOutput] = partial(self._run_forward_backward_pass, strength)
        if self._use_cuda_graphs and strength.threat.norm in LP_NORMS:
            forward_backward = CudaGraphCallable(forward_backward, self._generators)
        self._forward_backward_cache[strength.threat] = (strength, forward_backward)
        return forward_backward

    def _run_forward_backward_pass(self, strength: AttackStrength, *batch_tensors: Tensor) -> StepOutput:
        """Set each parameter's `grad` from this worker's batch, passed as the fields of a `TrainingBatch`."""
        chunks = [tensor.tensor_split(self._pool.micro_batch_count) for tensor in batch_tensors]
        micro_batches = list(map(TrainingBatch, *chunks, strict=True))
        process = partial(self._process_micro_batch, strength, len(batch_tensors[0]))
        outputs, gradients = zip(*self._pool.map(process, micro_batches, self._generators), strict=True)
        torch._foreach_copy_(self._gradients, gradients[0])
        for micro_batch_gradients in gradients[1:]:
            torch._foreach_add_(self._gradients, micro_batch_gradients)
        losses, perturbations = zip(*outputs, strict=True)
        return StepOutput(torch.stack(losses).sum(), torch.cat(perturbations))

    def _process_micro_batch(
        self, strength: AttackStrength, local_batch_size: int, batch: TrainingBatch, generator: torch.Generator
    ) -> tuple[StepOutput, Sequence[Tensor]]:
        """Augment, attack and backpropagate `batch`. Return the `StepOutput` and the parameter gradients."""
        full_batch = batch
        if strength.resolution:
            batch = batch.resize(strength.resolution)
        augmented = self._hyperparameters.augmentation.augment(batch.images / 255, generator)
        context = self._build_context(batch, augmented, strength, generator)
        adv_images = self._attack_batch(batch, context)

        loss_weight = len(adv_images) / local_batch_size / distributed.get_world_size()
        # `detach` makes a new leaf, so that `adv_images` itself never requires a gradient.
        loss, gradients, input_gradient = self._backpropagate_loss(context, adv_images.detach(), loss_weight)

        if not self._stores_perturbations(context):
            return StepOutput(loss, torch.zeros_like(full_batch.perturbations)), gradients
        if input_gradient is not None:  # the backward pass gives one more attack step at no cost
            adv_images = context.ball.step(adv_images, input_gradient, strength.step_size)
        perturbations = (adv_images - augmented.images).div_(context.ball.eps)
        perturbations = augmented.inverse_transform_perturbation(perturbations).half()
        if strength.resolution:
            perturbations = resize_perturbations(perturbations, full_batch.images.shape[2:])
        return StepOutput(loss, perturbations), gradients

    def _build_context(
        self, batch: TrainingBatch, augmented: AugmentedBatch, strength: AttackStrength, generator: torch.Generator
    ) -> BatchContext:
        ball = build_ball(augmented.images, strength.threat).scaled(strength.eps_scale)
        perturbations = augmented.transform_perturbation(batch.perturbations.float())
        start_scale = self._hyperparameters.stored_perturbation_scale if strength.threat.norm in LP_NORMS else 1
        teacher_probabilities = None
        if self._teacher:
            teacher_logits = self._compute_logits(self._teacher, generator, augmented.images)
            teacher_probabilities = (teacher_logits + self._logit_adjustment).softmax(1)
        return BatchContext(
            model=partial(self._compute_logits, self._model, generator),
            ball=ball,
            labels=batch.labels,
            initial_adv_images=augmented.images.add(perturbations, alpha=start_scale * ball.eps),
            attack_strength=strength,
            progress=self._progress,
            generator=generator,
            logit_adjustment=self._logit_adjustment,
            source_models=self._source_models,
            teacher_probabilities=teacher_probabilities,
            replay_mask=batch.replay_mask,
        )

    def _attack_batch(self, batch: TrainingBatch, context: BatchContext) -> Tensor:
        """Return the images to train on for `batch`: newly attacked (clean if eps is 0), pregenerated or replayed."""
        if not context.ball.eps:
            adv_images = context.images
        elif context.attack_strength.threat.norm in LP_NORMS:
            adv_images = self._recipe.attack(context)
        else:
            adv_images = attack_non_lp(context)
        if not self._stores_perturbations(context):
            # A nonzero perturbation can then only be a pregenerated example, which is used once.
            is_pregenerated = expand_to_batch(batch.perturbations.flatten(1).any(1))
            adv_images = torch.where(is_pregenerated, context.initial_adv_images.clamp(0, 1), adv_images)
        return torch.where(expand_to_batch(batch.replay_mask), batch.images / 255, adv_images).detach()

    def _uses_atta(self, context: BatchContext) -> bool:
        is_lp_threat = context.attack_strength.threat.norm in LP_NORMS
        return is_lp_threat and self._recipe.stores_perturbations and context.ball.eps > 0

    def _stores_perturbations(self, context: BatchContext) -> bool:
        is_patch_threat = context.attack_strength.threat.norm == "patch"
        return self._uses_atta(context) or (is_patch_threat and context.ball.eps > 0)

    def _backpropagate_loss(self, context: BatchContext, adv_images: Tensor, loss_weight: float) -> _BackwardOutput:
        if self._penalties:
            return self._backpropagate_with_penalties(context, adv_images, loss_weight)
        parameters = self.optimizer.parameters
        needs_input_gradient = self._uses_atta(context)
        adv_images.requires_grad_(needs_input_gradient)
        if self._anchor:
            loss = self._compute_loss(context, self._run_forward_pass(context, adv_images)) * loss_weight
        else:
            loss = self._recipe.loss(context, adv_images) * loss_weight
        inputs = [*parameters, adv_images] if needs_input_gradient else parameters
        gradients = torch.autograd.grad(loss, inputs, materialize_grads=True)
        input_gradient = gradients[-1] if needs_input_gradient else None
        return _BackwardOutput(loss.detach(), gradients[: len(parameters)], input_gradient)

    def _backpropagate_with_penalties(
        self, context: BatchContext, adv_images: Tensor, loss_weight: float
    ) -> _BackwardOutput:
        """Backpropagate the loss and the defences' penalties, which share one forward pass.

        The input gradient excludes the penalties, because they are not part of the attack's objective.
        """
        model = self._model
        assert isinstance(model, DefendedClassifier)
        output = self._run_forward_pass(context, adv_images.requires_grad_())
        loss = self._compute_loss(context, output) * loss_weight
        input_gradient = None
        if self._uses_atta(context):
            (input_gradient,) = torch.autograd.grad(loss, adv_images, retain_graph=True)
        loss = loss + loss_weight * sum(penalty.loss(model, context, output) for penalty in self._penalties)
        gradients = torch.autograd.grad(loss, self.optimizer.parameters, materialize_grads=True)
        return _BackwardOutput(loss.detach(), gradients, input_gradient)

    def _run_forward_pass(self, context: BatchContext, adv_images: Tensor) -> ForwardOutput:
        assert isinstance(self._model, DefendedClassifier)
        preprocessed = self._model.sample_view(adv_images, context.generator)
        with self._build_autocast_context():
            features, logits = self._model.compute_features_and_logits(preprocessed)
        return ForwardOutput(adv_images, None if features is None else features.float(), logits.float())

    def _compute_loss(self, context: BatchContext, output: ForwardOutput) -> Tensor:
        """Return the recipe's loss plus the anchor's, without repeating the forward pass that gave `output`."""

        def get_cached_logits(images: Tensor) -> Tensor:
            return output.logits if images is output.images else context.model(images)

        loss = self._recipe.loss(replace(context, model=get_cached_logits), output.images)
        if not self._anchor:
            return loss
        assert context.replay_mask is not None
        with self._build_autocast_context():
            anchor_loss = self._anchor.compute_loss(context.images, output, context.replay_mask)
        return loss + self._hyperparameters.anchor_weight * anchor_loss

    def _compute_logits(self, model: nn.Module, generator: torch.Generator, images: Tensor) -> Tensor:
        if isinstance(model, DefendedClassifier):
            # Preprocessors run in float32, because bfloat16 would round differently from the exported model.
            images = model.sample_view(images, generator)
            model = model.network
        with self._build_autocast_context():
            logits: Tensor = model(images)
        return logits.float()

    def _build_autocast_context(self) -> torch.autocast:
        enabled = self._hyperparameters.bfloat16
        return torch.autocast(self._device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def _build_generators(seed: int, count: int, device: torch.device) -> list[torch.Generator]:
    """Return `count` generators on `device`, with distinct seeds derived from `seed` and this process's rank."""
    seeds = torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
    return [torch.Generator(device).manual_seed(base_seed + distributed.get_rank()) for base_seed in seeds]


class MicroBatchPool:
    """A thread pool that divides torch's CPU threads among the micro-batches of a batch.

    This is faster than intra-op parallelism alone, especially on a loaded machine. A GPU has one micro-batch,
    and a CPU at most `max_count`.
    """

    def __init__(self, max_count: int, device: torch.device) -> None:
        thread_count = torch.get_num_threads()
        max_count = min(_MAX_MICRO_BATCH_COUNT, thread_count, max_count) if device.type == "cpu" else 1
        divisors = [count for count in range(2, max_count + 1) if thread_count % count == 0]
        self.micro_batch_count = max(divisors, default=1)
        self._executor = ThreadPoolExecutor(
            self.micro_batch_count,
            thread_name_prefix="micro-batch",
            initializer=_configure_worker_thread,
            initargs=(thread_count // self.micro_batch_count,),
        )

    def map[Result](self, function: Callable[..., Result], *arguments: Sequence[object]) -> list[Result]:
        """Call `function` once for each micro-batch, as the built-in `map` does. A single call runs in this thread."""
        if self.micro_batch_count == 1:
            return list(map(function, *arguments, strict=True))
        return list(self._executor.map(function, *arguments))

    def close(self) -> None:
        """Shut down the executor, and restore torch's thread count for new threads."""
        self._executor.shutdown()
        torch.set_num_threads(torch.get_num_threads())  # otherwise new threads inherit a worker thread's setting


def _configure_worker_thread(thread_count: int) -> None:
    torch.get_num_threads()  # a thread's first call loads the process's setting, which would override the next line
    torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)  # affects only this thread


class CudaGraphCallable[Result]:
    """A wrapper that runs `function` eagerly once, captures it as a CUDA graph on the second call, and then replays it.

    Each replay overwrites the previous result.

    Args:
        function: A function of tensors with fixed shapes, which never synchronizes with the device.
        generators: The generators that `function` draws from.
    """

    def __init__(self, function: Callable[..., Result], generators: Sequence[torch.Generator] = ()) -> None:
        self._function = function
        self._generators = generators
        self._static_inputs: list[Tensor] | None = None
        self._capture: tuple[torch.cuda.CUDAGraph, Result] | None = None

    def __call__(self, *inputs: Tensor) -> Result:
        if self._static_inputs is None:
            self._static_inputs = [tensor.clone() for tensor in inputs]
            return self._run_warmup_call(inputs)
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        if self._capture is None:
            self._capture = self._capture_graph(self._static_inputs)
        graph, static_result = self._capture
        graph.replay()
        return static_result

    def _run_warmup_call(self, inputs: Sequence[Tensor]) -> Result:
        """Call the function eagerly on `inputs`, because CUDA libraries' lazy initialization cannot be captured."""
        stream = _get_side_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = self._function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        return result

    def _capture_graph(self, inputs: Sequence[Tensor]) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph = torch.cuda.CUDAGraph()
        for generator in self._generators:
            graph.register_generator_state(generator)
        stream = _get_side_stream(torch.cuda.current_device())
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph, self._function(*inputs)


@cache
def _get_side_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)
