from sio.cli import main

main()
