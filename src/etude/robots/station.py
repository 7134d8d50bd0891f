"""The loop beside the drivers. It keeps the rate, watches for stalls, and obeys the operator.

It waits for no policy, camera, terminal or network: threads do, and leave it errands.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from etude.core.errors import EtudeError, InputError, first_line
from etude.robots import console
from etude.robots.beat import Beat
from etude.robots.config import RobotConfig
from etude.robots.layout import Layout
from etude.robots.safety import Guard, Stopped
from etude.robots.takeover import Hands, Role, ScriptedHands

_NO_APPROVAL = "A run asks to move the robot. Keep a hardware stop within reach."


class Abandoned(Exception):
    """Whoever asked has gone, or the station closes."""


@dataclass(eq=False)
class Caller:
    run: str
    """An approval holds for the callers of one run."""
    gone: bool = False
    heard_at: float = 0.0


@dataclass
class _Episode:
    caller: Caller
    left: int
    ends_at_goal: bool
    obs: Any = None
    postures: Any = None
    repeats: dict[str, int] = field(default_factory=dict)
    """For how many steps each camera has given the same frame."""
    seen_at: float = 0.0
    reached: int = 0
    verdict: str = ""
    cut: str = ""
    """Why it can't go on."""


class Station(Layout):
    def __init__(self, config: RobotConfig, name: str) -> None:
        super().__init__(config)
        self.beat, self._is_scripted = Beat(1 / config.rate), config.operator == "scripted"
        parts, limbs = (self.rig, self.spaces), self.rig.limbs
        self.hands = ScriptedHands(*parts, self.task) if self._is_scripted else Hands(*parts)
        self._requests: list[Callable[[], None]] = []
        self._stops: list[str] = []
        self.console = console.Console(self._post_key, name)
        self.guard = Guard(limbs, self.beat.period, self.console.say if config.dry_run else None)
        self._closing = self._faulted = self._told_to_go_on = False
        self._episode: _Episode | None = None
        self._caller: Caller | None = None
        self._run = ""
        """The one that is approved, or waits for that while the guard is stopped."""

    def request(self, work: Callable[[], None]) -> None:
        """Have the loop do something after the reset or step that is under way."""
        self.beat.post(self._requests.append, work)

    def post_stop(self, reason: str) -> None:
        """Any thread and any signal handler may. It counts even while parts are being enabled."""
        self._stops.append(reason)
        self.beat.post(lambda: self._stop(self._stops.pop(0)))

    def close(self) -> None:
        self._closing = True
        self.post_stop("It closes.")

    def run(self) -> None:
        try:
            while not self._closing:
                if self._requests:
                    self._requests.pop(0)()
                elif self.beat.wait(lambda: self._requests or self._closing):
                    self._watch()
        finally:
            self.guard.stop("It has closed.")

    def _tick(self, done: Callable[[], Any] = bool) -> None:
        def is_abandoned() -> bool:
            return self._closing or bool(self._caller and self._caller.gone)

        self.beat.wait(lambda: is_abandoned() or done())
        if is_abandoned():
            raise Abandoned

    @contextlib.contextmanager
    def _stopping_on_faults(self, passing: Any = (Abandoned, InputError)) -> Iterator[None]:
        try:
            yield
        except Stopped:
            pass
        except passing:
            raise
        except Exception as error:  # whatever a vendor's package raises
            self._faulted = True
            self._stop(str(error) if isinstance(error, EtudeError) else f"{first_line(error)}.")

    def _stop(self, reason: str) -> None:
        self.guard.stop(reason)
        self.hands.let_go()
        if self._episode:
            self._episode.cut = reason
        if self._run and not self._closing:
            self.console.ask(f"Stopped. {reason} Press y to go on.")

    def _post_key(self, key: str) -> None:
        if key == console.STOP:
            self.post_stop("The operator has pressed the stop key.")
        elif key != console.GONE:
            self.beat.post(self._press, key)
        elif not self._is_scripted:
            self.post_stop("The operator's terminal has gone.")

    def _press(self, key: str) -> None:
        if key == console.APPROVE and self._run and self.guard.stopped:
            self._approve()
        elif key == console.GO_ON:
            self._told_to_go_on = True
        elif key == console.CLUTCH:
            self.console.say("You are in control." if self.hands.toggle() else "You have let go.")
        elif key in (console.SUCCESS, console.FAILURE) and self._episode:
            self._episode.verdict = key
        for device in self.rig.teleop.values():
            device.part.press(key)

    def _approve(self) -> None:
        self.console.ask("")
        with self._stopping_on_faults(passing=()):
            if self._faulted:
                self.rig.disconnect()
                self.rig.connect()
            self.guard.approve(unless=lambda: bool(self._stops))
            self._faulted = False
            if not (self._is_scripted or self.config.dry_run):
                self.console.say(f"Approved. {console.HELP}")

    def _blind(self) -> str:
        cameras = self.rig.cameras.values()
        return next((c.trouble() for c in cameras if c.get(self.config.patience) is None), "")

    def _is_late(self, episode: _Episode) -> bool:
        return time.monotonic() - episode.seen_at > self.config.patience

    def _watch(self) -> None:
        """The watchdog. While no policy is in time, the operator may move the arms."""
        episode = self._episode
        if episode and not (self._is_late(episode) or episode.caller.gone or self._blind()):
            return
        with self._stopping_on_faults(passing=()):
            if self.guard.stopped or (wanted := self.hands.wanted()) is None:
                return self.guard.hold()
            self.guard.move(wanted)
            if episode:
                episode.cut = "The operator has moved the robot while the policy was late."

    @contextlib.contextmanager
    def _serving(self, caller: Caller) -> Iterator[None]:
        self._caller = caller
        try:
            yield
        except BaseException:
            self.finish(caller)
            raise
        finally:
            self._caller = None

    def finish(self, caller: Caller) -> None:
        if self._episode is None or self._episode.caller is caller:
            self._episode = None
            self.hands.begin("watches", 0)
            with self._stopping_on_faults(passing=()):
                self.guard.hold()

    def look(self, caller: Caller) -> dict[str, Any]:
        """Say what the sensors show. It needs no approval."""
        arms: dict[str, Any] = {
            limb.name: {
                "joints": (posture := limb.read()).flat(),
                "tip": limb.tip(posture)[:3, 3] if limb.chain else [],
                "problem": self.hands.problem(limb),
                "inside": limb.envelope.contains(posture.joints),
            }
            for limb in self.rig.limbs
        }
        return {"arms": arms, "images": self._images()}

    def _images(self) -> dict[str, Any]:
        return {name: each.get(self.config.patience) for name, each in self.rig.cameras.items()}

    def reset(self, caller: Caller, seed: int, limit: int, role: Role, ends_at_goal: bool) -> Any:
        """Wait for approval, go to the start, and return the first observation."""
        other = self._episode
        if other and not (other.caller is caller or other.caller.gone or self._is_late(other)):
            raise InputError("Another run is using the robot. Wait for it, or end it.")
        self._episode = None
        self.finish(caller)
        with self._serving(caller):
            if caller.run != self._run:
                self._ask_for(caller.run)
            while True:
                while self.guard.stopped:
                    self._tick()
                with self._stopping_on_faults():
                    self._prepare(caller, seed)
                    self.hands.begin(role, seed)
                    self.spaces.begin()
                    episode = _Episode(caller, limit, ends_at_goal)
                    if self._observe(episode):
                        self._episode = episode
                        return episode.obs

    def _ask_for(self, run: str) -> None:
        """A stop stays latched, also for an operator who is scripted."""
        is_latched, self._run = self._run and self.guard.stopped, run
        if (self._is_scripted or self.config.dry_run) and not is_latched:
            return self._approve()
        self.guard.stop(_NO_APPROVAL)
        first = "" if self.config.task.reset == "manual" else " It goes to its start first."
        self.console.ask(f"{_NO_APPROVAL}{first} Press y to approve.")

    def _wait_for(self, prompt: Callable[[], str]) -> None:
        while text := prompt():
            self.console.ask(text)
            self._tick()
            self._watch()
            if self.guard.stopped:
                raise Stopped
        self.console.ask("")

    def _wait_for_enter(self, prompt: str) -> None:
        self._told_to_go_on = self._is_scripted or self.config.dry_run
        self._wait_for(lambda: "" if self._told_to_go_on else prompt)

    def _prepare(self, caller: Caller, seed: int) -> None:
        """Whatever raises `Stopped` here makes it begin again."""

        def stall() -> str:
            is_silent = time.monotonic() - caller.heard_at > self.config.patience
            return self._blind() or ("The run is silent." if is_silent else "")

        way = "manual" if self.config.dry_run else self.config.task.reset
        prompt = "" if way == "scripted" else "Set the scene, and press Enter."
        if way != "manual":
            self._wait_for(
                lambda: "Let go, and it goes to its start." if self.hands.wanted() else ""
            )
        self._wait_for(stall)
        for wanted in () if way == "manual" else self.task.way_home(seed):
            if wanted is None:
                prompt = "The way to the start is blocked. Set the scene, and press Enter."
                break
            if (taken := self.hands.wanted()) or stall():
                self.guard.hold()
                self._wait_for_enter("Press Enter, and it goes on to its start." if taken else "")
                raise Stopped
            self.guard.move(wanted)
            self._tick()
        self._wait_for_enter(prompt)
        for device in self.rig.teleop.values():
            if device.get(self.config.patience) is None:
                self.console.say(f"{device.trouble()} Only the stop key can interrupt the policy.")

    def _observe(self, episode: _Episode) -> bool:
        images = self._images()
        if any(image is None for image in images.values()):
            return False
        for name, image in images.items() if episode.obs else ():
            is_old = image is episode.obs["images"][name]
            episode.repeats[name] = (episode.repeats.get(name, 0) + 1) * is_old
        now, postures = time.monotonic(), [limb.read() for limb in self.rig.limbs]
        state = self.spaces.state(episode.postures or postures, now - episode.seen_at)
        episode.obs, episode.seen_at = {"images": images, "state": state}, now
        episode.postures = postures
        return True

    def step(self, caller: Caller, action: Any) -> dict[str, Any]:
        """Execute an action, the operator's in its place, or none. Answer a period later."""
        if (episode := self._episode) is None or episode.caller is not caller:
            raise InputError("This episode is over, as another run has taken the robot.")
        with self._serving(caller):
            if action is not None:
                self.spaces.require_sound(action)
            with self._stopping_on_faults():
                if not episode.cut and (result := self._execute(episode, action)):
                    return result
            self.finish(caller)
            if not self.guard.stopped:
                self.console.say(f"{episode.cut} The arms hold, and the episode ends.")
            targets = [limb.target for limb in self.rig.limbs]
            held = {"obs": episode.obs, "executed": self.spaces.action(targets, targets)}
            spoilt = max(episode.repeats.values(), default=0)
            return held | {"truncated": True, "cut": episode.cut, "spoilt": spoilt}

    def _execute(self, episode: _Episode, action: np.ndarray | None) -> dict[str, Any] | None:
        self.beat.even_out(lambda: episode.cut)  # or the policy's jitter would be the arm's
        late, limbs = self._is_late(episode), self.rig.limbs
        episode.cut = episode.cut or self._blind()
        if episode.cut:
            return None
        if late:
            self.guard.hold()
        before = sent = [limb.target for limb in limbs]
        if (taken := self.hands.in_step()) is not None:
            sent = self.guard.move(self.spaces.within_reach(taken))
        elif action is not None and not late:
            sent = self.guard.move(self.spaces.postures(action))
        self._tick(lambda: episode.cut)
        if episode.cut or not self._observe(episode):
            episode.cut = episode.cut or self._blind()
            return None
        at_goal = self.task.distance() <= 1
        episode.left, episode.reached = episode.left - 1, episode.reached + at_goal
        arrived = episode.ends_at_goal and at_goal and episode.reached > self.config.task.linger
        won, terminated = episode.verdict == console.SUCCESS, arrived or bool(episode.verdict)
        if terminated or episode.left <= 0:
            self.finish(episode.caller)
        return {
            "obs": episode.obs,
            "executed": self.spaces.action(before, sent),
            "reward": float(won or (arrived and not episode.verdict)),
            "success": bool(won or (at_goal and not episode.verdict)),
            "terminated": bool(terminated),
            "truncated": episode.left <= 0 and not terminated,
            "intervened": taken is not None,
            "late": late and taken is None,
        }
