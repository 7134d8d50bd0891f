"""The operator's terminal. It reports no release, so a key counts for as long as it repeats."""

import time

import numpy as np

from etude.robots.parts import Intent, Teleoperator

_FORWARD, _BACKWARD, _CLOSE, _OPEN = "iju135", "klo246", "n", "m"
_REPEAT_S, _ENGAGED_S = 0.1, 1.0


class Keyboard(Teleoperator):
    def connect(self) -> None:
        self._pressed: dict[str, float] = {}

    def press(self, key: str) -> None:
        if key in (*_FORWARD, *_BACKWARD, _CLOSE, _OPEN):
            self._pressed = self._pressed | {key: time.monotonic()}

    def read(self) -> Intent:
        time.sleep(0.01)
        ages = {key: time.monotonic() - at for key, at in self._pressed.items()}
        forward, backward = (
            np.array([ages.get(key, np.inf) < _REPEAT_S for key in keys], float)
            for keys in (_FORWARD, _BACKWARD)
        )
        closed, opened = (ages.get(key, np.inf) for key in (_CLOSE, _OPEN))
        grip = float(opened < closed) if min(closed, opened) < _ENGAGED_S else None
        engaged = min(ages.values(), default=np.inf) < _ENGAGED_S
        return Intent(engaged or None, twist=forward - backward, grip=grip)

    def close(self) -> None:
        pass
