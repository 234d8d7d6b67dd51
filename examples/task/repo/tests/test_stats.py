import unittest

import stats


class StatsTest(unittest.TestCase):
    def test_mean(self) -> None:
        self.assertEqual(stats.mean([1, 2]), 1.5)

    def test_median(self) -> None:
        self.assertEqual(stats.median([9, 1, 5]), 5)

    def test_spread(self) -> None:
        self.assertEqual(stats.spread([3, 9, 4]), 6)

    def test_window(self) -> None:
        self.assertEqual(stats.window([1, 2, 3], 2), [[1, 2], [2, 3]])
