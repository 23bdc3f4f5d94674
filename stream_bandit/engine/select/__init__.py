"""From eligible ads to a drawn one: fitting the policy, probabilities, and limits that fill during a batch."""
