from stream_bandit.cli import main

main()
