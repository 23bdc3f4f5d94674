from tests.alarms import alarms, raised_and_cleared
from tests.client import Schema
from tests.wire.producers import published
from tests.wire.registry_server import RegistryServer

PASSWORD = "registry-secret-30aa"


def test_requests_wait_for_an_unreachable_registry_and_recovery_reads_framed_decisions(deploy):
    site = deploy(shards=1)
    client = site.client
    fields = [{"name": "request_id", "type": "string"}, {"name": "time", "type": "long"}]
    theirs = {"type": "record", "name": "shop.PageView", "fields": fields}
    with RegistryServer() as registry:
        old, new, client.decision_schema = (
            Schema(definition, registry.add(f"{site.prefix}{role}-value", definition))
            for role, definition in [
                ("requests", theirs),
                ("requests", published("request")),
                ("decisions", published("decision")),
            ]
        )
        registry.user_info = f"bandit:{PASSWORD}"
        url = registry.url.replace("//", f"//{registry.user_info}@")
        worker = site.worker(registry=url, checkpoint_s=3600, log_level="debug")
        [first] = client.ask(schema=old)

        registry.failure = "hang up"
        [waiting] = client.request(schema=new, placement="sidebar")
        site.wait(lambda: "registry_unavailable" in worker.log, "word of the outage")
        registry.failure = None
        client.await_answers()
        site.wait(lambda: raised_and_cleared(worker.log, "registry_unavailable"), "the alarm to clear")
        worker.crash()
        site.worker(registry=url)
        client.click(first.request_id)

        site.reconcile()

    assert client.decisions[waiting].placement == "sidebar"
    assert client.size_of("decisions") == 2
    assert PASSWORD not in worker.log


def test_a_click_whose_schema_is_forbidden_is_a_dead_letter_and_the_others_count(deploy):
    site = deploy(shards=1)
    client = site.client
    with RegistryServer() as registry:
        forbidden = registry.add("payroll-value", {"type": "record", "name": "Pay", "fields": []})
        registry.forbidden_ids = {1}
        definition = published("decision")
        client.decision_schema = Schema(definition, registry.add(f"{site.prefix}decisions-value", definition))
        worker = site.worker(registry=registry.url)
        [first] = client.ask()

        client.send("clicks", forbidden)
        client.totals["dead_letters"] += 1
        client.click(first.request_id)
        client.ask()
        site.reconcile()

    assert "the registry forbids reading schema 1" in worker.log
    assert "+registry_unavailable" not in alarms(worker.log)
