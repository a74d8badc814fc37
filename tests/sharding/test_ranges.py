import random

from shardwise.sharding.ranges import Dealer


def test_deals_cover_the_count_and_stay_close_to_the_shares():
    generator = random.Random(0)
    for _ in range(200):
        shares = [generator.choice([0.5, 1, 1, 3]) for _ in range(generator.randint(1, 8))]
        dealer, count, totals = Dealer(shares), generator.randint(0, 40), [0] * len(shares)
        for deals in range(1, 20):
            runs = dealer.deal(count)
            assert [unit for run in runs for unit in run] == list(range(count))
            for rank, run in enumerate(runs):
                totals[rank] += len(run)
                fair = count * shares[rank] / sum(shares)
                assert abs(len(run) - fair) < 1
                assert abs(totals[rank] - deals * fair) < 1.5
