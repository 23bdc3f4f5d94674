from tests.simulated.conftest import logs

__all__ = ["logs"]
