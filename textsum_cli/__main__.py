from textsum_cli.cli.main import main

main()
