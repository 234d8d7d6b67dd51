import unittest

from slug import slug


class Slug(unittest.TestCase):
    def test_punctuation_and_case(self):
        self.assertEqual(slug("Hello,  World!"), "hello-world")
