"""Finds the policy that a user names, which may be their own code, and writes a policy as text.

`load_policy` is the only function that imports a user's code. Give it only what the user wrote in a flag, an argument
or a setting. Text from a topic, a file of data or stored state goes to `parse_policy` or `describes`, which import
nothing.
"""

import re
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from importlib.util import find_spec
from inspect import isabstract
from typing import TypeAlias

from stream_bandit.errors import InvalidInput
from stream_bandit.policies.base import Policy
from stream_bandit.policies.guarded import Guarded
from stream_bandit.policies.registry import POLICIES, parse_policy, with_parameters

PolicyLike: TypeAlias = str | Policy | type[Policy]

ENTRY_POINTS = "stream_bandit.policies"
_DOTTED_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_CLASS_AND_PARAMETERS = re.compile(rf"\s*({_DOTTED_NAME}:{_DOTTED_NAME})\s*(?::(.*))?", re.DOTALL)


def load_policy(given: PolicyLike) -> Policy:
    """Return the policy for a built-in name, "module:Class", an entry point's name, a class or an instance.

    Text may end in ":key=value,...". Raises InvalidInput if there is no such policy. An error in the user's own
    module is left as it is, so that they get its traceback.
    """
    if isinstance(given, str):
        if (located := _locate(given)) is None:
            return parse_policy(given)
        target, parameters = located
        given = with_parameters(_policy_class(_imported(target), target), parameters, given)
    elif not isinstance(given, Policy):
        name = getattr(given, "__name__", type(given).__name__)
        given = with_parameters(_policy_class(given, name), "", name)
    if isinstance(given, Guarded) or type(given) in POLICIES.values():
        return given
    return Guarded(policy=given)


def check_policy_text(text: str) -> None:
    """Raise InvalidInput for any mistake in a policy's text that shows without importing code."""
    if _locate(text) is None:
        parse_policy(text)


def is_built_in(text: str) -> bool:
    """Whether this text describes a built-in policy, with valid parameters."""
    try:
        parse_policy(text)
    except InvalidInput:
        return False
    return True


def policy_text(policy: Policy) -> str:
    """Write a policy as text that is the same however the user named it.

    Only parameters that are text or numbers are written. Another, such as a trained model, is left out.
    """
    own = policy.policy if isinstance(policy, Guarded) else policy
    kind = type(own)
    name = kind.name if kind in POLICIES.values() else f"{kind.__module__}:{kind.__qualname__}"
    parameters = [
        f"{key}={value}"
        for key, value in own
        if key in kind.model_fields and isinstance(value, str | int | float) and value != kind.model_fields[key].default
    ]
    return f"{name}:{','.join(parameters)}" if parameters else name


def describes(stored: str, policy: Policy) -> bool:
    """Whether text from stored state stands for this policy, with the same parameters."""
    return (policy_text(parse_policy(stored)) if is_built_in(stored) else stored) == policy_text(policy)


def _locate(text: str) -> tuple[str, str] | None:
    """Return the "module:Class" and the parameters that the text names, or None if it is not a user's policy."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    if name == "column":
        raise InvalidInput(f"The policy {text!r} reads its probabilities from a log, so only a backtest can run it.")
    spelled_out = _CLASS_AND_PARAMETERS.fullmatch(text)
    if name.lower() in POLICIES:
        # A user may well call their file linucb.py. With no such file, "fixed:B" is a parameter that lacks its name.
        if not spelled_out or name in sys.stdlib_module_names or not _is_importable(name):
            return None
    elif not spelled_out:
        installed = entry_points(group=ENTRY_POINTS, name=name)
        if len(targets := sorted({entry.value for entry in installed})) > 1:
            raise InvalidInput(f"Several packages have a policy called {name!r}. Name one of: {', '.join(targets)}.")
        return (targets[0], rest) if targets else None
    return spelled_out[1], spelled_out[2] or ""


def _is_installed(module: str) -> bool:
    return module in sys.modules or find_spec(module) is not None


def _is_importable(module: str) -> bool:
    """Whether this top-level module is installed, or lies in the working directory."""
    return _is_installed(module) or PathFinder.find_spec(module, [""]) is not None


def _imported(target: str) -> object:
    """Import "module:Class". The working directory is searched last, and only if the module is nowhere else."""
    module, _, attribute = target.partition(":")
    package = module.partition(".")[0]
    if not _is_installed(package) and _is_importable(package):
        sys.path.append("")
    try:
        found: object = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        hint = " Leave out the .py." if module.endswith(".py") else ""
        raise InvalidInput(
            f"Cannot load the policy {target!r}: no module {module!r} is installed or in the working directory.{hint}"
        ) from None
    for name in attribute.split("."):
        if (found := getattr(found, name, None)) is None:
            raise InvalidInput(f"Cannot load the policy {target!r}: the module has no {attribute!r}.")
    return found


def _policy_class(found: object, name: str) -> type[Policy]:
    if not (isinstance(found, type) and issubclass(found, Policy)):
        raise InvalidInput(f"{name} is not a policy: it must be a subclass of stream_bandit.Policy.")
    if isabstract(found):
        raise InvalidInput(f"The policy {name} lacks the method {min(found.__abstractmethods__)}.")
    return found
