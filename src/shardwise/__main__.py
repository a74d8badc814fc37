from shardwise.cli.app import main

main()
