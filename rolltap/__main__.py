from rolltap.cli import main

main()
