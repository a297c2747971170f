"""`nn.TransformerEncoder`'s fast path gives zeros at padded positions, and its usual path does not.

A model is deployed on the fast path wherever torch takes that, and a search can only use the usual one.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

ARGUMENTS = inspect.signature(nn.TransformerEncoder.forward)


class EncoderPadding:
    def __init__(self, model: nn.Module) -> None:
        self.encoders = [module for module in model.modules() if isinstance(module, nn.TransformerEncoder)]
        self.zeroing: set[nn.Module] = set()
        self._padding: Tensor | None = None

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Find out from plain passes which encoders take the fast path. Hooks on their layers would prevent it."""
        with ExitStack() as hooks:
            for encoder in self.encoders:
                if encoder in self.zeroing:
                    continue

                def observe(values: Tensor, encoder: nn.Module = encoder) -> None:
                    padding = self._padding
                    if (
                        padding is not None
                        and padding.shape == values.shape[:2]
                        and padding.any()
                        and not values[padding].any()
                    ):
                        self.zeroing.add(encoder)

                hooks.enter_context(encoder.register_forward_pre_hook(self._note_padding, with_kwargs=True))
                if encoder.norm is None:
                    hooks.enter_context(encoder.register_forward_hook(lambda _, __, out, see=observe: see(out)))
                else:
                    hooks.enter_context(
                        encoder.norm.register_forward_pre_hook(lambda _, args, see=observe: see(args[0]))
                    )
            yield

    @contextmanager
    def as_deployed(self) -> Iterator[None]:
        """Make the usual path of those encoders give the same zeros."""
        with ExitStack() as hooks:
            for encoder in self.zeroing:
                hooks.enter_context(encoder.register_forward_pre_hook(self._note_padding, with_kwargs=True))
                hooks.enter_context(encoder.layers[-1].register_forward_hook(self._zero_padding))  # type: ignore[index, union-attr]
            yield

    def _note_padding(self, encoder: Any, args: Any, kwargs: Any) -> None:
        given = ARGUMENTS.bind_partial(encoder, *args, **kwargs).arguments
        padding = given.get("src_key_padding_mask")
        self._padding = None if padding is None or given.get("mask") is not None else padding != 0
        if (
            self._padding is not None
            and encoder.mask_check
            and (self._padding[..., :-1] > self._padding[..., 1:]).any()
        ):
            self._padding = None  # The fast path takes padding at the end alone.

    def _zero_padding(self, _: Any, __: Any, values: Tensor) -> Tensor:
        return values if self._padding is None else values.masked_fill(self._padding[..., None], 0)
