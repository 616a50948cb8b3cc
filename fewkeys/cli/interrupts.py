"""Ctrl-C: answered soon while a model reads, and between two tokens while it writes."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

_PATIENCE = 1  # seconds


@contextmanager
def quick_exit() -> Iterator[None]:
    """For work that writes no file. Ctrl-C ends the process if it has not ended the block within a second.

    Python raises KeyboardInterrupt only between operators, and dense attention over a long prompt is a single one.
    """
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    (signals, wakeup), is_over = socket.socketpair(), threading.Event()

    def watch() -> None:
        with signals:
            while number := signals.recv(1):
                if number[0] == signal.SIGINT and not is_over.wait(_PATIENCE):
                    os.write(2, b"\n")
                    os._exit(130)

    wakeup.setblocking(False)
    threading.Thread(target=watch, daemon=True).start()
    previous = signal.set_wakeup_fd(wakeup.fileno())
    try:
        yield
    finally:
        is_over.set()
        signal.set_wakeup_fd(previous)
        wakeup.close()


class StopAtCtrlC:
    """A stopping criterion. KeyboardInterrupt inside a forward would leave the cache unusable.

    It holds Ctrl-C back from `hold()` or the first new token on, until the block ends. A second Ctrl-C goes through.
    """

    def __enter__(self) -> Self:
        self.is_pressed = False
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        self.hold()
        return input_ids.new_full((len(input_ids),), self.is_pressed, dtype=torch.bool)

    def hold(self) -> None:
        is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler  # a background job ignores it
        if is_usual and not self.is_pressed and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._press)

    def _press(self, *_: Any) -> None:
        self.is_pressed = True
        self._release()

    def _release(self) -> None:
        if signal.getsignal(signal.SIGINT) == self._press:
            signal.signal(signal.SIGINT, signal.default_int_handler)
