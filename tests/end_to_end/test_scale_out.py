from tests.client import Users


def test_workers_share_the_shards_learn_as_one_and_hand_over_open_impressions(deploy):
    site = deploy(shards=4, policy="thompson", partitioner="off")  # Requests stay on the shards they are sent to.
    client = site.client
    first = site.worker()
    shown_by_first = client.ask(200, candidates=["A"])

    site.worker()
    site.wait(lambda: len(site.owners()) == 2, "two owners")
    # Only one shard, and so one worker, sees that B is best.
    client.users = Users(lambda decision: 0.5 * (decision.ad_id == "B"), delay_s=0.01)
    for ad_id in "ABC":
        client.ask(300, partition=0, candidates=[ad_id])
    site.reconcile()
    client.users = None
    for shard in range(4):
        site.wait(lambda s=shard: sum(d.ad_id == "B" for d in client.ask(20, partition=s)) >= 18, "B on each shard")
    assert client.impressions["B"] < 300 + 600  # They were told; they did not find out by many tries.

    first.stop()
    for decision in shown_by_first:
        client.click(decision.request_id)
    site.audit()
    assert client.overruled == 0


def test_partitions_can_be_added_while_running(deploy):
    site = deploy(shards=1)
    site.worker()
    [before] = site.client.ask()

    site.add_partitions("decisions", 3)
    site.add_partitions("requests", 3)
    site.add_partitions("clicks", 4)
    site.client.follow_decisions([1, 2])
    site.client.refresh()
    after = site.client.ask(40)[-1]
    assert site.client.size_of("decisions", 2)
    site.client.click(before.request_id, partition=3)
    site.client.click(after.request_id, partition=0)

    site.reconcile()


def test_request_partitions_added_before_their_decision_partitions_are_reported(deploy):
    site = deploy(shards=1)
    worker = site.worker()
    site.client.ask()
    worker.may_exit = True

    site.add_partitions("requests", 2)

    site.wait(lambda: f"{site.prefix}decisions has 1 partition" in worker.log, lambda: f"a complaint in {worker.log}")


def test_a_change_of_policy_keeps_what_was_learned_and_the_open_impressions(deploy):
    site = deploy()
    worker = site.worker(policy="random")
    decisions = site.client.ask(900)
    liked = [decision.request_id for decision in decisions if decision.ad_id == "C"]
    for request_id in liked[::2]:
        site.client.click(request_id)
    site.reconcile()
    worker.stop()

    site.worker(policy="thompson")

    assert sum(decision.ad_id == "C" for decision in site.client.ask(100)) > 90
    site.client.click(liked[1])
    site.reconcile()


def test_two_deployments_share_a_database_without_mixing(deploy, prefix):
    sites = [deploy(prefix=f"{prefix}{ads}.", ads=ads) for ads in ("AB", "BC")]
    for site in sites:
        site.worker(policy="random")

    # Both use the same request ids.
    for site, count in zip(sites, (40, 70), strict=True):
        for decision in site.client.ask(count)[:: count // 10]:
            site.client.click(decision.request_id)

    for site, ads in zip(sites, ("AB", "BC"), strict=True):
        site.reconcile()
        assert set(site.client.impressions) == set(ads)
