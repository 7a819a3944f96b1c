"""Lets a cache see the model's calls, of which transformers tells it too little.

A cache is handed keys and values only. It does not learn of padding, of the end of a forward
pass, at which states are final, or that `generate` has no token left to compute. So the first
cache of a model puts hooks on it. They do nothing in calls with any other cache.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from transformers import PreTrainedModel

Arguments = dict[str, Any]


class Observer:
    """A cache that the hooks call. Each method may change the arguments that it is given."""

    @property
    def kwargs(self) -> Arguments:
        raise NotImplementedError

    def reset(self) -> None:
        raise NotImplementedError

    @property
    def _needs_hooks(self) -> bool:
        """If this is false, a compiled forward pass leaves the hooks out, and stays one graph."""
        raise NotImplementedError

    def _before_generate(self, model: PreTrainedModel, prompt: Any, arguments: Arguments) -> None:
        raise NotImplementedError

    def _before_module(self, module: torch.nn.Module, arguments: Arguments) -> None:
        """Called for the model and for the modules inside it, since a caller may enter at any."""
        raise NotImplementedError

    def _after_module(self) -> None:
        raise NotImplementedError


def install(model: Any) -> None:
    if _BeforeGenerate.name in vars(model):
        return
    for module in {model, model.base_model, model.get_decoder()}:
        module.register_forward_pre_hook(_before, with_kwargs=True)
        module.register_forward_hook(_after, with_kwargs=True)
    vars(model)[_BeforeGenerate.name] = _BeforeGenerate(model)
    if hasattr(model.config, "original_max_position_embeddings"):
        vars(model).setdefault(_BeforeStep.name, _BeforeStep(model))


def _observer(args: tuple[Any, ...], kwargs: Arguments) -> Observer | None:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Observer):
            return value
    return None


def _forward_observer(args: tuple[Any, ...], kwargs: Arguments) -> Observer | None:
    cache = _observer(args, kwargs)
    if cache is None or (torch.compiler.is_compiling() and not cache._needs_hooks):
        return None
    return cache


def _before(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Arguments
) -> tuple[tuple[Any, ...], Arguments] | None:
    if (cache := _forward_observer(args, kwargs)) is None:
        return None
    return _begin_pass(cache, module, args, kwargs)  # type: ignore[no-any-return]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin_pass(
    cache: Observer, module: torch.nn.Module, args: tuple[Any, ...], kwargs: Arguments
) -> tuple[tuple[Any, ...], Arguments]:
    names = parameter_names(module)[: len(args)]
    arguments = dict(zip(names, args, strict=False)) | kwargs
    cache._before_module(module, arguments)
    return (*(arguments.pop(name) for name in names), *args[len(names) :]), arguments


def _after(module: torch.nn.Module, args: tuple[Any, ...], kwargs: Arguments, output: Any) -> None:
    if (cache := _forward_observer(args, kwargs)) is not None:
        _end_pass(cache)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end_pass(cache: Observer) -> None:
    cache._after_module()


def parameter_names(module: torch.nn.Module) -> list[str]:
    """The parameters of its class's `forward`. Compiling may have replaced the module's own."""
    return _names_after_self(type(module).forward)


@functools.cache
def _names_after_self(method: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]


class _Method:
    """Stands in for the method `name` of one model."""

    name: ClassVar[str]

    def __init__(self, model: PreTrainedModel) -> None:
        # A strong reference would keep the weights until the next collection of cycles.
        self._model = weakref.ref(model)

    @property
    def _original(self) -> Any:
        model = self._model()
        return getattr(type(model), self.name).__get__(model)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` reads it, to learn which arguments the model takes."""
        return inspect.signature(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets one that calls the copy."""
        return type(self), (self._model(),)


class _BeforeGenerate(_Method):
    """`generate` calls this first, with the whole prompt, whichever way it then decodes."""

    name = "_prepare_model_inputs"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        prompt, name, arguments = self._original(*args, **kwargs)
        if (cache := _observer((), arguments)) is not None:
            cache._before_generate(self._original.__self__, prompt, arguments)
        return prompt, name, arguments


class _BeforeStep(_Method):
    """Phi-3 drops its cache when it outgrows its short RoPE, and computes every token again.

    The blocks would then silently stay unwritten, so the cache is emptied and put back.
    """

    name = "prepare_inputs_for_generation"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._original(*args, **kwargs)
        if (cache := _observer((), kwargs)) is not None and _observer((), arguments) is None:
            cache.reset()
            arguments |= cache.kwargs
        return arguments
