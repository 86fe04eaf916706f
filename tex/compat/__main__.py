import sys

from tex.compat.runner import main

main(sys.argv[1:])
