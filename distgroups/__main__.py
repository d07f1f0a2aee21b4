from distgroups.cli import main

main()
