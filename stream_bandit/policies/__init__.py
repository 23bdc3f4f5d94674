"""The policies, one a file, behind one protocol and one registry."""

from stream_bandit.policies.base import Model, Policy
from stream_bandit.policies.registry import DEFAULT_POLICY, POLICIES, parse_policy

__all__ = ["DEFAULT_POLICY", "POLICIES", "Model", "Policy", "parse_policy"]
