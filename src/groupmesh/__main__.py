from groupmesh.cli import main

main()
