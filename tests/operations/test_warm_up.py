import subprocess
import sys
from pathlib import Path

from numba.core.dispatcher import Dispatcher

from stream_bandit.service.run import warm_up
from tests.operations.site import Site


def compiled():
    modules = [module for name, module in sys.modules.items() if name.startswith("stream_bandit")]
    kernels = [value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)]
    return {(kernel.__name__, signature) for kernel in kernels for signature in kernel.signatures}


def serve_after_warming_up():
    site = Site(workers=0, policy="auto")
    warm_up(site.settings)
    warm = compiled()
    site.start()
    site.play(8, context={"geo": "de"}, candidates=["a", "b"])
    site.put_ad("a", pricing="cpc", bid_micros=5, targeting={"geo": ["de"]})
    site.put_ad("b", pricing="cpm", bid_micros=5000, total_budget_micros=900, frequency_cap=3, frequency_window_s=60)
    site.play(5, context={"geo": "de"}, user_id="someone")
    shared_cap = {"frequency_cap": 2, "frequency_window_s": 60, "frequency_scope": "advertiser"}
    site.put_ad("c", advertiser_id="x", schedule=["mon-sun"], targeting_not={"topic": ["crime"]}, **shared_cap)
    site.play(5, tags={"topic": ["golf", "cars"]}, user_id="someone", candidates=["c"])
    site.put_ad("d", impression_goal=10**6, ends_at=site.clock.now_ms() + 3_600_000)
    site.play(5, user_id="someone")
    site.clock.elapsed += 400_000
    site.play(5, user_id="someone")
    assert site.clicks
    assert not (late := compiled() - warm), late


def test_serving_compiles_nothing_that_the_warm_up_did_not():
    # In a new process, since other tests have compiled everything in this one.
    script = "from tests.operations.test_warm_up import serve_after_warming_up as run; run()"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
