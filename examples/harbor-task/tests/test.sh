#!/bin/bash
cd /app || exit
echo "build $(cat build-id)"
if python3 -m unittest discover --start-directory /tests; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
