"""The built-in policies by name, and the parser of parameters. Nothing here imports a user's code."""

from pydantic import ValidationError

from stream_bandit.errors import InvalidInput, explain
from stream_bandit.policies.asy_cname import AsyCname
from stream_bandit.policies.auto import Auto
from stream_bandit.policies.base import Policy
from stream_bandit.policies.bootstrap import Bootstrap
from stream_bandit.policies.cname import Cname
from stream_bandit.policies.con_cname import ConCname
from stream_bandit.policies.epsilon_greedy import EpsilonGreedy
from stream_bandit.policies.exp3 import Exp3
from stream_bandit.policies.fixed import Fixed
from stream_bandit.policies.greedy import Greedy
from stream_bandit.policies.linucb import LinUcb
from stream_bandit.policies.random import Random
from stream_bandit.policies.softmax import Softmax
from stream_bandit.policies.syn_cname import SynCname
from stream_bandit.policies.thompson import Thompson
from stream_bandit.policies.ucb1 import Ucb1
from stream_bandit.policies.ucb_normal import UcbNormal

POLICIES: dict[str, type[Policy]] = {
    p.name: p
    for p in (
        Auto,
        Ucb1,
        Thompson,
        ConCname,
        Cname,
        SynCname,
        AsyCname,
        Bootstrap,
        LinUcb,
        UcbNormal,
        EpsilonGreedy,
        Greedy,
        Softmax,
        Exp3,
        Random,
        Fixed,
    )
}
DEFAULT_POLICY = "auto"


def parse_policy(text: str) -> Policy:
    """Return the built-in policy that "name" or "name:key=value,..." describes, or raise InvalidInput."""
    name, _, parameters = text.partition(":")
    policy = POLICIES.get(name.strip().lower())
    if policy is None:
        raise InvalidInput(
            f"Unknown policy {name!r}. The policies are: {', '.join(POLICIES)}. Name one of your own as module:Class."
        )
    return with_parameters(policy, parameters, text)


def with_parameters(policy: type[Policy], parameters: str, text: str) -> Policy:
    """Make a policy of this class from "key=value,...". An error quotes `text`, which is what the user wrote."""
    pairs = (item.partition("=") for item in parameters.split(",") if item.strip())
    try:
        return policy.model_validate({key.strip(): value.strip() for key, _, value in pairs})
    except ValidationError as error:
        if error.errors()[0]["type"] == "frozen_instance":
            raise InvalidInput(
                f"Bad policy {text!r}: it sets an attribute, but a policy is frozen. In place of __init__, declare "
                "each parameter as a field, such as `rate: float = 0.1`."
            ) from None
        valid = ", ".join(policy.model_fields) or "none"
        raise InvalidInput(f"Bad policy {text!r}: {explain(error)}. Its parameters are: {valid}.") from None
