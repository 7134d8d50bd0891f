"""The loop beside the drivers. It keeps the rate, watches for stalls, and obeys the operator.

It waits for no policy, camera, terminal or network: threads do, and leave errands in its inbox.
"""

import contextlib
import functools
import queue
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from etude.core.errors import EtudeError, InputError, first_line
from etude.robots import console
from etude.robots.config import RobotConfig
from etude.robots.rig import Rig
from etude.robots.safety import Guard, Stopped
from etude.robots.spaces import Spaces
from etude.robots.takeover import Hands, Role, ScriptedHands
from etude.robots.task import Task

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
    seen_at: float = 0.0
    reached: int = 0
    verdict: str = ""
    cut: str = ""
    """Why it can't go on."""


class Layout:
    """What follows from the keys alone."""

    def __init__(self, config: RobotConfig) -> None:
        self.config, self.rig = config, Rig(config)
        self.spaces, self.task = Spaces(config, self.rig), Task(config, self.rig.limbs)

    def describe(self) -> dict[str, Any]:
        return {
            "embodiment": self.spaces.embodiment.to_json(),
            "ranges": [[j.low, j.high] for limb in self.rig.limbs for j in limb.joints],
            "instruction": self.config.task.instruction,
            "has_goal": bool(self.task.goals),
            "has_teleop": bool(self.rig.teleop) or self.config.operator == "scripted",
            "dry_run": self.config.dry_run,
        }


class Station(Layout):
    def __init__(self, config: RobotConfig, name: str) -> None:
        super().__init__(config)
        self.period, self._is_scripted = 1 / config.rate, config.operator == "scripted"
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._requests: list[Callable[[], None]] = []
        parts = self.rig, self.spaces
        self.hands = ScriptedHands(*parts, self.task) if self._is_scripted else Hands(*parts)
        self.console = console.Console(lambda key: self.post(self._press, key), name)
        self.guard = Guard(
            self.rig.limbs, self.period, self.console.say if config.dry_run else None
        )
        self.closing = self._faulted = self._told_to_go_on = False
        self._episode: _Episode | None = None
        self._caller: Caller | None = None
        self._asking = self._approved = ""
        self._due = time.monotonic()

    def post(self, errand: Callable[..., None], *arguments: Any) -> None:
        """Have the loop do something at once. Any thread and any signal handler may."""
        self._inbox.put(functools.partial(errand, *arguments))

    def request(self, work: Callable[[], None]) -> None:
        """Have it do something after the reset or step that is under way."""
        self.post(self._requests.append, work)

    def close(self) -> None:
        self.closing = True

    def run(self) -> None:
        try:
            while not self.closing:
                if self._requests:
                    self._requests.pop(0)()
                    continue
                with contextlib.suppress(Abandoned):
                    if self._tick(lambda: bool(self._requests), idle=True):
                        self._watch()
        finally:
            self.guard.stop("It has closed.")

    def _tick(self, done: Callable[[], bool] = bool, *, idle: bool = False) -> bool:
        """Run errands until the next period begins, and say whether it has before `done`.

        A policy's answer comes within a period, so waiting for it does not use one up.
        """
        due = self._due + self.period
        if due < (now := time.monotonic()):
            due = now + self.period
        while True:
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=max(0.0, due - time.monotonic()))()
            if self.closing or (self._caller and self._caller.gone):
                raise Abandoned
            if not self._inbox.empty():  # a stop may be among them
                continue
            if done():
                return False
            if time.monotonic() >= due:
                self._due = due
                return True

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
            self.stop(str(error) if isinstance(error, EtudeError) else f"{first_line(error)}.")

    def stop(self, reason: str) -> None:
        self.guard.stop(reason)
        self.hands.begin("watches", 0)
        if self._episode:
            self._episode.cut = reason
        if self._approved:
            self._asking = self._asking or self._approved
            self.console.ask(f"Stopped. {reason} Press y to go on.")

    def _press(self, key: str) -> None:
        if key == console.STOP:
            self.stop("The operator has pressed the stop key.")
        elif key == console.GONE and not self._is_scripted:
            self.stop("The operator's terminal has closed.")
        elif key == console.APPROVE and self._asking:
            self._approve()
        elif key == console.GO_ON:
            self._told_to_go_on = True
        elif key == console.CLUTCH:
            self.hands.clutch = not self.hands.clutch
            self.console.say("You are in control." if self.hands.clutch else "You have let go.")
        elif key in (console.SUCCESS, console.FAILURE) and self._episode:
            self._episode.verdict = key
        for device in self.rig.teleop.values():
            getattr(device.part, "press", bool)(key)

    def _approve(self) -> None:
        self._approved = self._asking
        self.console.ask("")
        with self._stopping_on_faults(passing=()):
            if self._faulted:
                self.rig.disconnect()
                self.rig.connect()
            self.guard.approve()
            self._faulted, self._asking = False, ""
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
            if caller.run != self._approved:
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
        """A stop that is latched stays so, also for an operator who is scripted."""
        is_latched = self._approved and self.guard.stopped
        self._asking, self._approved = run, self._approved if is_latched else ""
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

    def _prepare(self, caller: Caller, seed: int) -> None:
        def stall() -> str:
            is_silent = time.monotonic() - caller.heard_at > self.config.patience
            return self._blind() or ("The run is silent." if is_silent else "")

        way = self.config.task.reset
        prompt = "" if way == "scripted" else "Set the scene, and press Enter."
        self._wait_for(stall)
        for wanted in () if way == "manual" or self.config.dry_run else self.task.way_home(seed):
            if wanted is None or self.hands.wanted() is not None:
                prompt = "The way to the start was not finished. Set the scene, and press Enter."
                break
            if stall():
                self.guard.hold()
                raise Stopped
            self.guard.move(wanted)
            self._tick()
        self._told_to_go_on = self._is_scripted or self.config.dry_run
        self._wait_for(lambda: "" if self._told_to_go_on else prompt)

    def _observe(self, episode: _Episode) -> bool:
        images = self._images()
        if any(image is None for image in images.values()):
            return False
        now, postures = time.monotonic(), [limb.read() for limb in self.rig.limbs]
        state = self.spaces.state(episode.postures or postures, now - episode.seen_at)
        episode.postures = postures
        episode.obs, episode.seen_at = {"images": images, "state": state}, now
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
            return held | {"truncated": True, "cut": episode.cut}

    def _execute(self, episode: _Episode, action: np.ndarray | None) -> dict[str, Any] | None:
        late, limbs = self._is_late(episode), self.rig.limbs
        episode.cut = self._blind()
        if episode.cut:
            return None
        if late:
            self.guard.hold()
        before = sent = [limb.target for limb in limbs]
        if (taken := self.hands.in_step()) is not None:
            sent = self.guard.move(self.spaces.within_reach(taken))
        elif action is not None and not late:
            sent = self.guard.move(self.spaces.postures(action))
        self._tick(lambda: bool(episode.cut))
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
