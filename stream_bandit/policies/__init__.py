"""The policies, one a file, behind one protocol and one registry, and the loading of users' own."""

from stream_bandit.policies.base import Model, Policy
from stream_bandit.policies.guarded import with_fallback
from stream_bandit.policies.loading import (
    PolicyLike,
    check_policy_text,
    describes,
    is_built_in,
    load_policy,
    policy_text,
)
from stream_bandit.policies.registry import DEFAULT_POLICY, POLICIES, parse_policy

__all__ = [
    "DEFAULT_POLICY",
    "POLICIES",
    "Model",
    "Policy",
    "PolicyLike",
    "check_policy_text",
    "describes",
    "is_built_in",
    "load_policy",
    "parse_policy",
    "policy_text",
    "with_fallback",
]
